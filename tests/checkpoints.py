"""Small checkpoints: as transformers saves them, and by hand in the published quantized formats."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

HIDDEN, EXPERTS, TOP_K, LAYER = 64, 8, 2, 1

_DEEPSEEK = {
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 40,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1},
    "glm4_moe": _DEEPSEEK | {"norm_topk_prob": False},
    "mixtral": {"num_local_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
    "granitemoeshared": {"num_local_experts": EXPERTS, "shared_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": EXPERTS, "swiglu_limit": 1.5},
}


def saved_by_transformers(folder, model_type, **options):
    """Returns transformers' own block of LAYER, in float32 and on NumPy arrays."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 48, "num_experts_per_tok": TOP_K}
    rest = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    # Kimi-K2 is DeepSeek-V3's code under a name of its own.
    known_as = model_type.replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(
        known_as, **sizes, **rest, **tokens, **MODELS[model_type]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        spread = 0.1 if "correction" in name else 0.5 if "bias" in name else HIDDEN**-0.5
        tensor.copy_((spread * torch.randn(tensor.shape)).bfloat16())
    if model_type == "gpt_oss":
        # transformers 5.17 clamps at 7, whatever its config says. 5.27 follows the config.
        model.model.layers[LAYER].mlp.experts.limit = config.swiglu_limit
    model.save_pretrained(folder, **options)
    edit_config(folder, model_type=model_type)

    layer = model.model.layers[LAYER]
    names = "mlp", "block_sparse_moe", "shared_mlp"
    blocks = [getattr(layer, name) for name in names if hasattr(layer, name)]

    @torch.no_grad()
    def block(x):
        outputs = [one(torch.from_numpy(x.astype("float32"))[None]) for one in blocks]
        return sum(out[0] if isinstance(out, tuple) else out for out in outputs)[0].numpy()

    return block


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write(folder, config, tensors, shard_of=None):
    """`shard_of` gives a tensor's file by its name within LAYER."""
    folder.mkdir(exist_ok=True)
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "num_experts_per_tok": TOP_K}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    files = {name: shard_of(name) if shard_of else "model.safetensors" for name in tensors}
    prefix = f"model.layers.{LAYER}."
    for file in set(files.values()):
        own = {prefix + name: one for name, one in tensors.items() if files[name] == file}
        save_file({name: np.array(one, order="C") for name, one in own.items()}, folder / file)
    if shard_of:
        index = {"weight_map": {prefix + name: file for name, file in files.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def deepseek_fp8(hidden=144, intermediate=128, block=(128, 128), scale_name="weight_scale_inv"):
    """A config, its tensors, and each matrix's true values."""
    rng, values = np.random.default_rng(0), {}
    tensors = {
        "mlp.gate.weight": (rng.integers(-7, 8, (EXPERTS, hidden)) / 32).astype("bfloat16"),
        "mlp.gate.e_score_correction_bias": rng.random(EXPERTS, "float32") / 10,
    }
    for module in (*(f"experts.{e}" for e in range(EXPERTS)), "shared_experts"):
        for matrix in ("gate", "up", "down"):
            shape = (hidden, intermediate) if matrix == "down" else (intermediate, hidden)
            blocks = [-(-extent // step) for extent, step in zip(shape, block, strict=True)]
            codes = (32 * rng.standard_normal(shape)).astype("float8_e4m3fn")
            scales = 2 ** rng.integers(-10, -7, blocks).astype("float32")
            name = f"mlp.{module}.{matrix}_proj"
            tensors |= {f"{name}.weight": codes, f"{name}.{scale_name}": scales}
            values[name] = (
                codes.astype("float32") * np.kron(scales, np.ones(block))[: shape[0], : shape[1]]
            )
    config = _DEEPSEEK | {
        "model_type": "deepseek_v3",
        "hidden_size": hidden,
        "moe_intermediate_size": intermediate,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": block},
    }
    return config, tensors, values


def shard_for_each_expert(name):
    return f"expert-{name.split('.')[2]}.safetensors" if ".experts." in name else "rest.safetensors"


def trained_layer():
    """The folder of one, without which the test is skipped."""
    if "CUPY_EP_TEST_LAYER" not in os.environ:
        pytest.skip("needs $CUPY_EP_TEST_LAYER: see docs/testing.md")
    return Path(os.environ["CUPY_EP_TEST_LAYER"])

"""A sharded transformers model against the whole one."""

import copy
from functools import partial

import pytest

import cupy_ep as ep
from tests.checkpoints import HIDDEN, MODELS, TOP_K

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import cupy_ep.transformers  # noqa: E402

VOCABULARY = 32
# For each rank: sequences, their length, and the tokens to generate.
WORK = [(2, 7, 2), (1, 3, 5)]


def random_model(model_type, device):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 48, "num_experts_per_tok": TOP_K}
    rest = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, **rest, **tokens, **MODELS[model_type]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.2)
    return model.to(device).eval()


def prompts_of(rank, device):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(3, VOCABULARY, WORK[rank][:2], generator=generator).to(device)


def backward(model, prompts):
    result = model(prompts, labels=prompts)
    result.loss.backward()
    return result.logits


def gradients_of(model):
    return {name: one.grad.clone() for name, one in model.named_parameters()}


def compare_family(group, model_type, device):
    whole, prompts = random_model(model_type, device), prompts_of(group.rank, device)
    known_to_an_optimizer = [*(model := copy.deepcopy(whole)).parameters()]
    assert ep.transformers.shard(model, group, max_tokens=14, timeout=240) is model
    assert [*map(id, model.parameters())] == [*map(id, known_to_an_optimizer)]
    torch.testing.assert_close(backward(model, prompts), backward(whole, prompts))

    # An expert has seen the tokens of all ranks, and every other parameter only this rank's.
    of_own_tokens = gradients_of(whole)
    backward(whole, prompts_of(1 - group.rank, device))
    wanted = {
        name: both.chunk(2)[group.rank] if ".experts." in name else of_own_tokens[name]
        for name, both in gradients_of(whole).items()
    }
    assert any(".experts." in name for name in wanted)
    torch.testing.assert_close(gradients_of(model), wanted, rtol=1e-4, atol=1e-5)

    length = dict.fromkeys(("min_new_tokens", "max_new_tokens"), WORK[group.rank][2])
    assert model.generate(prompts, **length).equal(whole.generate(prompts, **length))
    with torch.no_grad():
        torch.testing.assert_close(model(prompts).logits, whole(prompts).logits)


def compare_families(group, device):
    for model_type in ("qwen3_moe", "deepseek_v3", "gpt_oss", "mixtral"):
        compare_family(group, model_type, device)


def test_logits_gradients_and_generation_are_the_whole_models(spawn, device):
    spawn(compare_families, 2, device)


def misuse(group, device):
    with pytest.raises(ValueError, match="Linear has none"):
        ep.transformers.shard(torch.nn.Linear(1, 1), group, max_tokens=4)
    whole = random_model("mixtral", device)
    model = ep.transformers.shard(copy.deepcopy(whole), group, max_tokens=7, timeout=240)
    with pytest.raises(ValueError, match="already sharded"):
        ep.transformers.shard(model, group, max_tokens=4)
    with pytest.raises(ep.Error, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(ep.Error, match="only this rank's experts"):
        model.save_pretrained("nowhere")

    # The first rank's prompts are too long, and it serves the second all the same.
    prompts, length = prompts_of(group.rank, device), {"max_new_tokens": 3}
    if group.rank == 0:
        with pytest.raises(ValueError, match=r"at most max_tokens \(7\) tokens, got 14"):
            model.generate(prompts, **length)
    else:
        assert model.generate(prompts, **length).equal(whole.generate(prompts, **length))

    with pytest.raises(ep.Error, match="unless all are in generate"):
        model.model.layers[group.rank].mlp(torch.ones(1, 1, HIDDEN, device=device))


def data_parallel(group, device, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=group.rank, world_size=2
    )
    parallel = torch.nn.parallel.DistributedDataParallel
    whole, prompts = random_model("mixtral", device), prompts_of(group.rank, device)
    shard = partial(ep.transformers.shard, group=group, max_tokens=14, timeout=240)
    outer = parallel(shard(torch.nn.Sequential(copy.deepcopy(whole))))
    torch.testing.assert_close(outer(prompts).logits, whole(prompts).logits)
    with pytest.raises(ep.Error, match="has replaced this rank's experts"):
        parallel(torch.nn.Sequential(shard(whole)))(prompts)
    torch.distributed.destroy_process_group()


def test_data_parallel_leaves_the_experts_alone_or_is_refused(spawn, device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    spawn(data_parallel, 2, device, tmp_path)


def test_misuse_is_refused_and_hangs_no_peer(spawn, device):
    spawn(misuse, 2, device)

"""The dispatchers of vLLM and SGLang, run unedited from their wheels. See test_engines.py."""

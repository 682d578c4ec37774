"""The commands and the server give with `--device cuda` what they give on the CPU."""

import json

import pytest

import plait
from adapters import write_adapter
from processes import run_plait
from serve.servers import serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def test_cuda_server_with_an_adapter_a_draft_and_a_grammar(tiny, tmp_path):
    write_adapter(tmp_path, tiny)
    twin, chat = plait.Generator(tiny, adapters={"a": tmp_path}), [{"role": "user", "content": "Hi"}]
    schema = {"enum": ["the cat", "a hall"]}
    (plain,) = twin.generate([[5, 6, 7]], max_new_tokens=6, adapter="a")
    (formatted,) = twin.generate([chat], json_schema=schema, adapter="a")
    with serving(tiny, "--device=cuda", f"--lora=a={tmp_path}", f"--draft-model={tiny}", "--kv-memory=64MiB") as server:

        def choice(route, **body):
            return server.http.post(f"/v1/{route}", json={"model": "a", "temperature": 0} | body).json()["choices"][0]

        scores = choice("completions", prompt=[5, 6, 7], max_tokens=6, logprobs=2)["logprobs"]["token_logprobs"]
        assert scores == pytest.approx(plain.log_probs, abs=2e-4)
        format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        assert choice("chat/completions", messages=chat, response_format=format)["message"]["content"] == formatted.text


def test_cuda_generate_with_a_merged_adapter_and_a_draft(tiny, tmp_path):
    write_adapter(tmp_path, tiny)
    (expected,) = plait.Generator(tiny, adapter=tmp_path).generate("Hi", max_new_tokens=6)
    flags = ["--adapter", tmp_path, "--draft-model", tiny, "--num-assistant-tokens=2", "--max-new-tokens=6", "--json"]
    process = run_plait("generate", tiny, "Hi", "--device=cuda", *flags)
    assert json.loads(process.stdout)["log_probs"] == pytest.approx(expected.log_probs, abs=2e-4)

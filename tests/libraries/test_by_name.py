"""A model of Transformers by its folder or its name."""

import http.server
import json
import threading

import pytest

import floodmark
from tests.libraries.sizes import CACHE_PER_TOKEN, CONFIG, IN_MATRICES, LAYERS, MATRICES, PARAMETERS, WORDS


def test_a_generation_ends_with_the_whole_cache(tiny):
    report = floodmark.analyze(tiny, device="A100", batch=16, prompt=100, new_tokens=20_000).to_dict()
    assert (report["parameters"], report["cache_bytes_per_token"]) == (PARAMETERS, CACHE_PER_TOKEN)
    assert [stage["kind"] for stage in report["stages"]] == ["prefill", "decode"]
    assert report["complete"]
    # The last token is never fed. While a layer's keys or values grow, it has them twice.
    whole = 16 * 20_099 * CACHE_PER_TOKEN
    assert whole <= report["breakdown"]["cache"] <= whole * (1 + 1 / (2 * LAYERS))


def test_qlora_has_packed_weights_with_their_scales_and_state_for_the_adapters_alone(tiny):
    report = floodmark.analyze(tiny, device="A100", lora=8, quantize="nf4", dims={"sequence_length": 64}).to_dict()
    adapters = LAYERS * 8 * sum(rows + columns for rows, columns in MATRICES)
    assert report["parameters"] == PARAMETERS + adapters
    weights = IN_MATRICES // 2 + IN_MATRICES // 64 * 4 + (PARAMETERS - IN_MATRICES + adapters) * 4
    assert report["breakdown"]["weights"] == pytest.approx(weights, abs=2048)  # the codebooks and RoPE's frequencies
    assert report["breakdown"]["optimizer_state"] == pytest.approx(2 * 4 * adapters, abs=512)


def test_inference_takes_the_precision_and_the_length(tiny):
    report = floodmark.analyze(tiny, precision="bfloat16", batch=4, dims={"sequence_length": 1000}).to_dict()
    assert report["mode"] == "inference"
    assert report["breakdown"]["weights"] == pytest.approx(2 * PARAMETERS, abs=512)
    assert report["breakdown"]["activations"] >= 4 * 1000 * WORDS * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantize": "float8"}, "int8, int4 and nf4"),
        ({"mode": "inference", "lora": 4}, "--mode training"),
        ({"prompt": 10}, "--new-tokens N"),
        ({"mode": "training", "quantize": "int8", "device": "T4"}, "Add --lora"),
    ],
)
def test_an_option_that_cannot_apply_names_the_way_out(tiny, options, words):
    with pytest.raises(floodmark.FloodmarkError, match=words):
        floodmark.analyze(tiny, **options)


@pytest.fixture
def hub(monkeypatch):
    """It has one open model and one gated one, and notes what it is asked for."""
    asked, config = [], json.dumps(CONFIG).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            is_there = self.path.startswith("/owner/open/") and self.path.endswith("/config.json")
            is_gated = "owner/gated" in self.path
            self.send_response(200 if is_there else 403 if is_gated else 404)
            headers = {"ETag": '"e"', "X-Repo-Commit": "a" * 40, "Content-Length": len(config) * is_there}
            for name, value in (headers | {"X-Error-Code": "GatedRepo" if is_gated else "EntryNotFound"}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(config * (is_there and self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield asked
        server.shutdown()


def test_of_a_name_only_configs_are_fetched(hub):
    assert floodmark.analyze("owner/open").to_dict()["parameters"] == PARAMETERS
    files = [path for path in hub if "/resolve/" in path]
    assert files
    assert all(path.endswith((".json", ".py")) for path in files)


def test_a_gated_model_is_told_from_a_hub_that_is_out_of_reach(hub, monkeypatch):
    with pytest.raises(floodmark.FloodmarkError, match="owner/gated is gated"):
        floodmark.analyze("owner/gated")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(floodmark.FloodmarkError, match="unreachable"):
        floodmark.analyze("owner/other")

"""Runs llama.cpp's server on a SmolLM2 folder, converted to its format in float32."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import aioflow as af

PROGRAM = shutil.which("llama-server")


@contextlib.contextmanager
def running(folder: Path, slots: int) -> Iterator[str]:
    """Gives its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        _convert(folder, file := Path(scratch, "model.gguf"))
        command = [PROGRAM, "--model", file, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--parallel", str(slots), "--ctx-size", str(256 * slots)]
        command += ["--threads", str(len(os.sched_getaffinity(0)))]
        # Every round repeats the prompts, which it would otherwise remember.
        command += ["--no-cache-prompt", "--log-disable"]
        with subprocess.Popen(command) as process:
            try:
                while not _is_ready(address := f"http://127.0.0.1:{port}"):
                    if process.poll() is not None:
                        raise subprocess.CalledProcessError(process.returncode, command)
                    time.sleep(0.1)
                yield address
            finally:
                process.terminate()


def _is_ready(address: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/health"):
        return True
    return False


def _convert(folder: Path, file: Path) -> None:
    import gguf

    config, tokenizer, chat = [
        json.loads((folder / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    ]
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary = tokenizer["model"]["vocab"]
    words = sorted(vocabulary, key=vocabulary.get)
    special = {each["content"] for each in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in words]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_types(kinds)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in af.load(folder, "cpu").result().items():
        weight = tensor.numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

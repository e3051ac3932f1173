"""Imports vLLM once, then forks a `vllm` command for each line of JSON on its standard input.

`vllm_server.py` runs this file with vLLM's packages in front. It answers each line with the new
process's id, and ends those processes when its input closes.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import types

# What a server would import only after it has started.
LATE_IMPORTS = """
    entrypoints.cli.benchmark.main entrypoints.cli.launch entrypoints.cli.openai
    entrypoints.cli.run_batch entrypoints.cli.serve v1.engine.async_llm v1.engine.core
    v1.worker.cpu_worker v1.attention.backends.cpu_attn model_executor.models.llama
    model_executor.models.qwen3_vl
"""


def import_vllm():
    """Imports vLLM as on a CPU with AVX2 alone, and so that it starts no second interpreter."""
    import torch

    for feature in ("avx512", "avx512_bf16", "amx_tile"):
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)
    # PyPI's torchvision has operators only for CUDA's torch. The processors need none of them.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")

    from vllm.model_executor.models import registry
    from vllm.utils import system_utils

    registry._run_in_subprocess = lambda inspect: inspect()
    system_utils.get_mp_context = lambda: multiprocessing.get_context("fork")
    for module in LATE_IMPORTS.split():
        importlib.import_module(f"vllm.{module}")


def run_8_bit_experts_dequantised():
    """Stands in for the kernels of FP8 and int8 experts, which need a GPU or Intel's AMX.

    vLLM's own code still builds the 8-bit layer, and loads a folder's codes and scales into it.
    Their products then go to its kernel for plain experts.
    """
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w8a8_fp8 as fp8,
    )
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w8a8_int8 as int8,
    )

    def dequantise(method, layer):
        """Replaces the loaded layer's codes with their values."""
        for name in ("w13_weight", "w2_weight"):
            codes, scales = getattr(layer, name), getattr(layer, f"{name}_scale")
            codes.data = (codes.float() * scales).to(method.moe.in_dtype)
        layer._replace_quant_method(UnquantizedFusedMoEMethod(method.moe))
        layer.quant_method.process_weights_after_loading(layer)

    fp8.select_fp8_moe_backend = int8.select_int8_moe_backend = lambda **_: (None, None)
    for method in (fp8.CompressedTensorsW8A8Fp8MoEMethod, int8.CompressedTensorsW8A8Int8MoEMethod):
        method.is_monolithic = False
        method.process_weights_after_loading = dequantise


def run_experts_beside_adapters():
    """Keeps the CPU's kernel for experts under `--enable-lora`, which otherwise asks for Triton's.

    That kernel takes no adapter, so `--lora-target-modules` must leave the experts out.
    """
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)


def become_server(arguments, environment, folder, log):
    """Runs `vllm` with those arguments in this process, which leads a new session."""
    from vllm.entrypoints.cli.main import main

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(folder)
    os.environ.update(environment)
    sys.argv = ["vllm", *arguments]
    main()


def fork_servers():
    """Serves the requests on standard input."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output.
    gc.disable()
    import_vllm()
    run_8_bit_experts_dequantised()
    run_experts_beside_adapters()
    gc.freeze()  # A collection would copy every page into each server.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # A server that ends is then gone at once.
    running = set()
    for line in sys.stdin:
        request = json.loads(line)
        if "stop" in request:
            running.remove(request["stop"])
            stop(request["stop"])
        elif server := os.fork():
            running.add(server)
            print(server, file=answers)
        else:
            answers.close()
            return become_server(**request)
    for server in running:
        stop(server)
    return None


def stop(server):
    """Ends a server and its engine."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server, signal.SIGKILL)


if __name__ == "__main__":
    fork_servers()

"""Greedy generation with a Llama-style model whose MLPs are split over torchrun's ranks.

Every rank keeps the whole of attention, so the number of ranks need not divide the number of heads (SmolLM2 has 9).
"""

import argparse
import json
import os
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer


def keep_share(linear: torch.nn.Linear, dim: int) -> None:
    """Cuts a layer down to this rank's share of its outputs (dim 0) or inputs (dim 1)."""
    if linear.bias is not None:
        raise SystemExit("this example can't split an MLP that has biases")
    share = linear.weight.detach().tensor_split(dist.get_world_size(), dim)[dist.get_rank()]
    # A view would keep the whole matrix in memory.
    linear.weight = torch.nn.Parameter(share.clone(), requires_grad=False)
    linear.out_features, linear.in_features = share.shape


def shard_mlp(mlp: torch.nn.Module) -> None:
    """The activation works element by element, so the ranks need to talk only once, to add up their outputs."""
    keep_share(mlp.gate_proj, dim=0)
    keep_share(mlp.up_proj, dim=0)
    keep_share(mlp.down_proj, dim=1)
    mlp.register_forward_hook(sum_over_ranks)


def sum_over_ranks(_module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> None:
    dist.all_reduce(output)


def join_ranks() -> torch.device:
    if os.environ.get("BERTH_GPU_SIMULATED") == "1" or not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    # CUDA shows a job only the GPUs that it was granted, numbered from 0.
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def report(line: str) -> None:
    if dist.get_rank() == 0:
        # One write, so that another rank's output can't land inside the line.
        print(f"{line}\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face name or a directory")
    parser.add_argument("--prompt", default="What is a GPU?")
    parser.add_argument("--new-tokens", type=int, default=16)
    args = parser.parse_args()

    device = join_ranks()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # The order of the sums depends on the number of ranks. In 16 bits, that rounding can change the text.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for layer in model.model.layers:
        shard_mlp(layer.mlp)
    model.to(device)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": args.prompt}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)

    # Keeps the slowest rank's loading out of the timing.
    dist.barrier()
    report(f"loaded: {args.model} ranks={dist.get_world_size()} device={device.type} backend={dist.get_backend()}")

    started = time.perf_counter()
    output = model.generate(**prompt, do_sample=False, min_new_tokens=args.new_tokens, max_new_tokens=args.new_tokens)
    tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
    elapsed = time.perf_counter() - started

    # Quoted, to keep it on one line.
    report(f"text: {json.dumps(tokenizer.decode(tokens))}")
    report(f"tokens/s: {len(tokens) / elapsed:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

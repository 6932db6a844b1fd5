"""Run the speed benchmarks and print their tables as Markdown."""

import argparse
import importlib
import pkgutil
import platform

import torch

from benchmarks import cases
from benchmarks.timing import Options


def main(arguments: list[str] | None = None) -> None:
    names = [module.name for module in pkgutil.iter_modules(cases.__path__)]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=positive, help="instead of each case's own batch size")
    parser.add_argument("--rounds", type=positive, help="instead of each case's own repeats")
    parser.add_argument("--channels-last", action="store_true", help="networks' memory format")
    parser.add_argument("--autocast", action="store_true", help="run the networks in bfloat16")
    parser.add_argument("--compile", action="store_true", help="`step` under torch.compile")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--data", help="places-coco's folder, for `job` and `sharing`")
    settings = vars(parser.parse_args(arguments))
    chosen, options = settings.pop("names") or names, Options(**settings)
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"unknown benchmark {', '.join(unknown)}: choose from {', '.join(names)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")

    hardware = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}, {options}")
    for name in chosen:
        torch.manual_seed(0)
        for table in importlib.import_module(f"{cases.__name__}.{name}").tables(options):
            print(f"\n{table}", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    main()

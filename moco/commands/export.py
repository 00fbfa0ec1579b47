"""Write the backbone for use elsewhere."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import path


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=path, metavar="RUN")
    parser.add_argument("out", type=path, metavar="OUT.safetensors|DIR", help="DIR: for sentence-transformers")


def run(options: Namespace) -> None:
    from moco.runs.export import export

    export(options.run, options.out)

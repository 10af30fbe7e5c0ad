"""`python -m onnxkiln` is the `onnxkiln` command."""

from onnxkiln.cli.app import main

if __name__ == "__main__":
    main()

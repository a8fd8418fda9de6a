"""`python -m taxoscope`, which is what torchrun, deepspeed and accelerate start."""

from .launcher.cli import main

main()

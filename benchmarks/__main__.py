"""Every speed and memory benchmark for this machine's device, as one JSON object."""

import json

from .measuring import machine
from .suite import SUITE, run

print(json.dumps({"machine": machine()} | {name: run(name) for name in SUITE}, indent=2))

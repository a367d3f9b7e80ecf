"""host_commands.py COMPILE_COMMANDS FOLDER: keeps one C++ command for each file in FOLDER, and prints the files."""

import json
import sys
from pathlib import Path

source, folder = map(Path, sys.argv[1:])
commands = {entry["file"]: entry for entry in json.loads(source.read_text()) if " -x cu " not in entry["command"]}
folder.mkdir(exist_ok=True)
(folder / source.name).write_text(json.dumps(list(commands.values())))
print(*sorted(commands), sep="\n")

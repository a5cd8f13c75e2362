import argparse
import shlex

from . import install

parser = argparse.ArgumentParser(description="Install a stand-in SDK, and print its environment.")
parser.add_argument("dir")
parser.add_argument("--version", default="1.22.0")
parser.add_argument("--chips", type=int, default=4)
args = parser.parse_args()
for name, value in install(args.dir, args.version, args.chips).environ.items():
    print(f"export {name}={shlex.quote(value)}")

import argparse

from convolt.backends.gpu.build.archive import write_archive
from convolt.backends.gpu.build.builder import build

parser = argparse.ArgumentParser(description="Brings the built GPU kernels up to date with their sources.")
parser.add_argument("--archive", action="store_true", help="also refresh their committed archive")
archives = parser.parse_args().archive
print(f"built {build()} kernel variants")
if archives:
    write_archive()

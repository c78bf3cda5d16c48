"""`python -m kdjax.kernels.native` builds the library in place, for the installed JAX."""

from kdjax.kernels.native import build

if __name__ == "__main__":
    print(build.build(build.FOLDER))

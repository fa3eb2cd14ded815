# The tools that the reference is made with.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-format=22.1.0
  - doxygen=1.18.0
  - griffe=2.0.0
  - python=3.12

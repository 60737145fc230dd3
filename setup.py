"""Package layout. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages("supervisor") + find_packages(include=["megatron_patches*"]),
    package_dir={"failslow": "supervisor/failslow", "megatron_patches": "megatron_patches"},
    package_data={"": ["py.typed", "*.lua", "templates/*"]},
)

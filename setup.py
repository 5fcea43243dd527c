"""Selects the packages to install. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["retrieval_*", "*_jax", "*_jax.*"]), "retrieval_jax.presets"],
    # The presets are installed inside retrieval_jax, so that no top-level `configs` appears.
    package_dir={"retrieval_jax.presets": "configs"},
    package_data={"": ["py.typed", "*.html", "*.css", "*.js"]},
)

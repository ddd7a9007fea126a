"""The metadata is in pyproject.toml. This file puts gin_configs/ inside the built package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["amago_like*"]), "amago_like.gin_configs"],
    package_dir={"amago_like.gin_configs": "gin_configs"},
    package_data={
        "amago_like": ["py.typed"],
        "amago_like.gin_configs": ["*.gin"],
        "amago_like.report": ["*.html"],
    },
)

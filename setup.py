"""Ships tools/ and configs/ under names that cannot clash. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["qd4v", "qd4v_core*", "qd4v_pretrain*", "qd4v_dense*"]),
        "qd4v_tools",
        "qd4v_tools.analysis",
        "qd4v_tools.checking",
        "qd4v_tools.readout",
        "qd4v_tools.readout.data",
        "qd4v_tools.readout.solvers",
        "qd4v_configs",
        "qd4v_configs._base_",
        "qd4v_configs.pretrain",
        "qd4v_configs.readout",
    ],
    package_dir={"qd4v_tools": "tools", "qd4v_configs": "configs"},
    package_data={"": ["*.yaml", "templates/*.html", "py.typed"]},
)

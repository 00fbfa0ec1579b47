from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="moco",
    version="0.3.0",
    description="Momentum contrast, with the staleness of its negatives measured",
    python_requires=">=3.14",
    # configs/ is installed as moco/recipes, so that recipes are found by name outside a checkout.
    packages=[*find_packages(include=["moco", "moco.*"]), "moco.recipes", "moco.recipes.sweeps"],
    package_dir={"moco.recipes": "configs"},
    package_data={"": ["*.yaml", "*.css", "*.html", "*.pyi", "py.typed"]},
    install_requires=Path(__file__).with_name("requirements.txt").read_text().split(),
    extras_require={
        "text": ["transformers>=5"],
        "dicom": ["pydicom>=3", "python-gdcm>=3.0.24", "pyjpegls>=1.4"],
        "heic": ["pillow-heif>=1"],
        "bench": ["lightly>=1.6", "pandas", "sentence-transformers[train]>=5"],
        "dev": [
            "transformers>=5",
            "pydicom>=3",
            "python-gdcm>=3.0.24",
            "pyjpegls>=1.4",
            "pillow-heif>=1",
            "pytest",
            "pytest-xdist>=3.8",
            "ruff",
            "mypy",
            "import-linter",
            "types-PyYAML",
            "pytorch-metric-learning>=3.1",
            "pytrec-eval-terrier",
            "pandas",
            "sentence-transformers>=5",
        ],
    },
    entry_points={"console_scripts": ["moco = moco.commands.main:main"]},
)

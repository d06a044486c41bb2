# conda env create --file environment.yml, from this folder. The versions are in requirements.txt.
name: s3msd
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - --requirement requirements.txt
      - --editable .

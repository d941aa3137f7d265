# Binder reads this file and not the one at the root. postBuild installs the project itself.
name: nki-workbench
channels:
  - conda-forge
dependencies:
  - python=3.12
  - beautifulsoup4>=4.12
  - cloudpickle>=3.0
  - greenlet>=3.0
  - ipyevents>=2.0.2
  - ipython>=8.12
  - ipywidgets>=8.1
  - jupyter_client>=8.0
  - jupyter_core>=5.7
  - jupyterlab>=4.2
  - markupsafe>=2.1
  - matplotlib-base>=3.8
  - ml_dtypes>=0.5
  - msgspec>=0.19
  - nbconvert>=7.16
  - nbformat>=5.9
  - numpy>=2.0
  - packaging>=23.0
  - pandas>=2.2
  - papermill>=2.6
  - pyarrow>=15.0
  - scipy>=1.13
  - simpy>=4.1
  - tqdm>=4.66
  - traitlets>=5.9
  - pip

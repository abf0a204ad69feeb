name: selftest

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  selftest:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, packages: ".[webgpu]", gpu: webgpu }
          - { os: windows-latest, packages: ".[webgpu]", gpu: webgpu }
          - { os: macos-15, packages: ". torch mlx", gpu: metal }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install a software Vulkan driver
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes mesa-vulkan-drivers libvulkan1
      - run: python -m pip install ${{ matrix.packages }}
      # Naming the GPU makes its absence a failure.
      - run: tilewise selftest --device cpu --device ${{ matrix.gpu }} | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Build an export with Apple's compilers
        if: runner.os == 'macOS'
        run: |
          python - <<'END'
          import pathlib, numpy as np, tilewise as tw
          img = np.zeros((8, 8, 3), np.uint8)
          blur = tw.export(tw.gaussian, img, 2, target="metal", schedule="staged", textures=True)
          edges = tw.export(tw.sobel, img, target="metal", stage="fragment")
          for each in (blur, edges):
              pathlib.Path(f"{each.name}.metal").write_text(str(each))
              pathlib.Path(f"{each.name}.swift").write_text(each.swift)
          END
          for file in *.metal; do xcrun metal -c "$file" -o "$file.air"; done
          xcrun swiftc -typecheck *.swift

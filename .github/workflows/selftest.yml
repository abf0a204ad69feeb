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

  swift-packages:
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install .
      - name: Export
        run: |
          python examples/live_camera.py packages/Glow
          python - <<'END'
          import pathlib, numpy as np, tilewise as tw
          img = np.zeros((40, 48, 4), np.uint8)
          for each in (
              tw.export(tw.sobel, img, target="metal", name="Edges", stage="fragment"),
              tw.export(tw.carve, img, 40, target="metal", name="Carve", textures=True),
              tw.export(tw.MOG2().apply, img[..., :3], target="metal", name="Motion"),
          ):
              each.save(f"packages/{each.name}")
              pathlib.Path(f"packages/{each.name}.swift").write_text(each.swift)
          END
      # A package compiles its shaders when it runs, so building it does not check them.
      - name: Compile the shaders
        run: |
          for file in packages/*/Sources/*/Shaders/*.metal; do
            for sdk in macosx iphoneos; do
              xcrun --sdk "$sdk" metal -fno-fast-math -c "$file" -o "$RUNNER_TEMP/shaders.air"
            done
          done
      - name: Build the packages for macOS and iOS
        run: |
          for package in packages/*/; do (
            cd "$package"
            swift build
            xcodebuild -quiet -scheme "$(basename "$package")" -destination generic/platform=iOS build
          ) done
      - name: Type-check the functions and the camera example
        run: |
          xcrun swiftc -typecheck packages/*.swift
          built=$(swift build --package-path packages/Glow --show-bin-path)
          xcrun swiftc -typecheck -swift-version 6 -I "$built/Modules" examples/LiveCamera.swift

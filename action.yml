name: Kernelpost
description: Run a suite of kernel cases on a Kernelpost service, and fail on a wrong result or a slower kernel.
branding:
  icon: cpu
  color: purple

inputs:
  url:
    description: The service.
    required: true
  api-key:
    description: The key, if the service needs one. Pass it from a secret.
    default: ""
  paths:
    description: Cases or directories of cases, one per line.
    required: true
  junit:
    description: Where to write a JUnit XML report.
    default: ""
  baseline:
    description: A baseline file. A case fails if it is slower than there.
    default: ""
  update-baseline:
    description: With "true", record the timings in the baseline instead.
    default: "false"
  target:
    description: auto, cuda or opencl, for the cases that name none.
    default: ""
  device:
    description: Part of a device's name, for the cases that name none.
    default: ""

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.15"
        update-environment: false
    - name: Install Kernelpost
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        # The build hook only prepares the playground, which a client does not serve.
        HATCH_BUILD_NO_HOOKS: "true"
      run: |
        "$PYTHON" -m venv --without-pip "$RUNNER_TEMP/kernelpost"
        "$PYTHON" -m pip --python "$RUNNER_TEMP/kernelpost" install --quiet --no-compile \
          --constraint "$GITHUB_ACTION_PATH/requirements.lock" "$GITHUB_ACTION_PATH"
    - name: Run the cases
      shell: bash
      # The inputs reach the shell as variables, so none of them is ever read as a command.
      env:
        CASE_PATHS: ${{ inputs.paths }}
        KERNELPOST_URL: ${{ inputs.url }}
        KERNELPOST_API_KEY: ${{ inputs.api-key }}
        KERNELPOST_JUNIT: ${{ inputs.junit }}
        KERNELPOST_BASELINE: ${{ inputs.baseline }}
        KERNELPOST_UPDATE_BASELINE: ${{ inputs.update-baseline }}
        KERNELPOST_TARGET: ${{ inputs.target }}
        KERNELPOST_DEVICE: ${{ inputs.device }}
      run: |
        paths=()
        while read -r path; do
          if [ -n "$path" ]; then paths+=("$path"); fi
        done <<< "$CASE_PATHS"
        "$RUNNER_TEMP/kernelpost/bin/kernelpost" test -- "${paths[@]}"

#!/usr/bin/env bash
# Builds, tests, sanitizes and benchmarks on a machine with a GPU, with the active Python.
#
#   [DATA=DIRECTORY] scripts/gpu_check.sh [OUTPUT_DIRECTORY [STEP...]]
#
# The default is every step, most valuable first. Each has a timeout of under nine minutes, writes
# STEP.log as it goes, and runs even if an earlier one failed. A summary comes last, and the exit
# status says whether any step failed. A step whose tool or Python package is missing is skipped,
# and the summary names both. DATA holds MNIST, for a machine that cannot download it.
set -uo pipefail
cd "$(dirname "$0")/.."
all_steps=(build test sanitize train kernels models profile launches sweep)
steps=("${@:2}")
[ ${#steps[@]} -gt 0 ] || steps=("${all_steps[@]}")
for step in "${steps[@]}"; do
  [[ " ${all_steps[*]} " == *" $step "* ]] && continue
  echo "STEP must be one of: ${all_steps[*]}; got '$step'" >&2
  exit 2
done
export output=${1:-benchmark-results} PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1 TALU_BACKEND=native
mkdir -p "$output"

export skipped_status=77

# skip_step REASON
skip_step() {
  echo "$1"
  exit $skipped_status
}

# require_modules EXTRA MODULE...
require_modules() {
  local missing
  missing=$(python -c 'import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))' "${@:2}") || exit
  [ -z "$missing" ] || skip_step "pip install '.[$1]' provides the missing modules: $missing"
}

require_benchmark_modules() { require_modules bench matplotlib rich timm torchvision; }

run_benchmark() {
  require_benchmark_modules
  python -m benchmarks "$@" --device cuda --workers "$(nproc)" --output "$output" --no-plot
}

# The kernels without torch, which starts slowly under the sanitizer.
build_program() { python scripts/build_gpu_programs.py "$1"; }

step_build() { python -m talu_cuda && python -c 'import torch; torch.cuda.init()'; }

step_test() {
  require_modules test hypothesis pytest xdist
  OMP_NUM_THREADS=2 python -m pytest -q -n auto --maxprocesses 12 --ignore tests/install \
    --continue-on-collection-errors
}

# The shim's checks on the real kernels: every reduction strategy, each array in its own allocation.
step_sanitize() {
  build_program check_cuda || return
  if ! hash compute-sanitizer 2>/dev/null; then
    printf '%s\n' bfloat16 float32 float16 float64 |
      xargs -P "$(nproc)" -L 1 build/gpu/check_cuda | grep -v '^launch ' || return
    skip_step "compute-sanitizer is not on PATH; the checks pass without it"
  fi
  printf '%s\n' {memcheck,racecheck,synccheck,initcheck}' '{bfloat16,float32,float16,float64} |
    xargs -P "$(nproc)" -L 1 sh -c 'compute-sanitizer --tool "$0" --prefix "$0 $1:" \
      --error-exitcode 1 --print-limit 5 build/gpu/check_cuda "$1"' | grep -v '^launch '
}

step_train() {
  require_benchmark_modules
  python -m benchmarks train --batch-norm --device cuda ${DATA:+--data "$DATA"} |
    awk '{ print } /^Test accuracy/ { accuracy = $3 + 0 } END { exit accuracy < 99 }'
}

step_kernels() {
  run_benchmark activation --targets --seconds 80
  local activation_status=$?
  run_benchmark blocks --targets --seconds 240 && return $activation_status
}

step_models() { run_benchmark models --targets --seconds 270; }

step_profile() {
  run_benchmark models --model resnet50 --only train --contenders talu relu --profile
}

step_launches() { build_program sweep_launch_configs && build/gpu/sweep_launch_configs; }

step_sweep() { run_benchmark sweep --targets --seconds 90; }

export -f skip_step require_modules require_benchmark_modules run_benchmark build_program \
  "${all_steps[@]/#/step_}"
status=0 summary=
for step in "${steps[@]}"; do
  echo "== $step"
  start=$SECONDS
  timeout --kill-after=10 520 bash -o pipefail -c "step_$step" 2>&1 | tee "$output/$step.log"
  case $? in
    0) result=passed ;;
    "$skipped_status") result=skipped ;;
    *) result="failed with status $?" status=1 ;;
  esac
  summary+="$step: $result in $((SECONDS - start)) s: $(tail -n 1 "$output/$step.log" | cut -c 1-100)"$'\n'
done
printf '== Summary\n%s' "$summary"
exit $status

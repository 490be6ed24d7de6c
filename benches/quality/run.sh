#!/usr/bin/env bash
# Measures what docs/quality.md shows: run.sh TEXT LAMBADA [RUN]... Then report.py rewrites its tables.
# Runs may go at once. DEVICE is where (cuda), and TURBOQUANT and KEY_FAULTS are the two programs, if built.
# The larger models run only when named.
set -euo pipefail
text="$(realpath "$1")"
lambada="$(realpath "$2")"
shift 2
cd "$(dirname "$0")/results"

device="${DEVICE:-cuda}"
build="cargo xtask run"
[[ $device != cuda* ]] || build+=" --features cuda"
small=HuggingFaceTB/SmolLM2-135M-Instruct
pythia=EleutherAI/pythia-160m
exact=+sinks=4+window=16

evaluate() {
    ${TURBOQUANT:-$build --} eval --json --device "$device" --model "$@" >"$run.json"
}

# score MODEL WINDOWS [FLAG]...
score() {
    evaluate "$1" --text "$text" --recall --context "${context:-2048}" --dtype "${dtype:-f32}" --windows "${@:2}"
}

recipes() {
    run="recipes-$1" evaluate $small --text "$text" --recall --dtype f32 --context "$1" --windows "$2" \
        --format={paper-{mse4,qjl4},vllm-{3,4}bit,turbo{2,3},polar,q4_0}{,$exact} \
        --format={paper-{mse2,mse3,outlier,qjl3},vllm-{4bit-boundary,k3v4,k8v4},turbo{2-boundary,4},q8_0}
}

[ $# -gt 0 ] || set -- 135m pythia ageing faults recipes vllm-as-shipped bf16 needles lambada
for run; do
    case $run in
    135m) score $small 2 --format={k4v4,k3.5v2.5,k2.5v2,vllm-4bit{,$exact},q4_0-rotated,fp8,kivi4} ;;
    pythia) score $pythia 2 --format={k4v4,k2.5v2,vllm-4bit,fp8} ;;
    ageing) device=cpu context=4096 score $small 2 --format={k4v4{,+aged=k2.5v2{,+age=1024},+aged=k2v2},k2.5v2,k2v2} ;;
    faults) ${KEY_FAULTS:-$build --example key_faults --} $small "$text" 1 "$device" >faults.json ;;
    recipes) recipes 1024 4 && recipes 4096 1 ;;
    vllm-as-shipped) score $small 2 --exact-prompt --format=vllm-4bit-boundary ;;
    bf16) dtype=bf16 score $small 2 --format=k4v4 ;;
    360m) score HuggingFaceTB/SmolLM2-360M-Instruct 2 --format={k4v4,k2.5v2,vllm-4bit} ;;
    3b) context=1024 score HuggingFaceTB/SmolLM3-3B 1 --format={k4v4,k2.5v2} ;;
    needles)
        evaluate $small --dtype f32 --text "$text" --needle --tasks single,keys,values,variables --questions 200 \
            --lengths 1K,2K --format={k4v4,k2.5v2,paper-mse4,vllm-4bit}
        ;;
    lambada) evaluate $small --dtype f32 --last-word "$lambada" --format={k4v4,k2.5v2,paper-mse4,vllm-4bit} ;;
    *) echo "unknown run $run" >&2 && exit 2 ;;
    esac
done

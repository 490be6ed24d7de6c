#!/usr/bin/env bash
# Measures what docs/quality.md shows: run.sh TEXT LAMBADA [RUN]... Then report.py rewrites its tables.
# Runs may go at once. DEVICE is where (cuda), and TURBOQUANT and KEY_FAULTS are the two programs, if built.
set -euo pipefail
text="$(realpath "$1")"
lambada="$(realpath "$2")"
shift 2
cd "$(dirname "$0")/results"

device="${DEVICE:-cuda}"
small=HuggingFaceTB/SmolLM2-135M-Instruct
pythia=EleutherAI/pythia-160m
exact=+sinks=4+window=16

evaluate() {
    ${TURBOQUANT:-cargo xtask run --features cuda --} eval --json --device "$device" --model "$@" >"$run.json"
}

# score MODEL WINDOWS [FLAG]...
score() {
    evaluate "$1" --text "$text" --recall --context "${context:-2048}" --dtype "${dtype:-f32}" --windows "${@:2}"
}

[ $# -gt 0 ] || set -- 135m-{ours,leads,paper,vllm,turbo,q4,q8,polar,outlier,kivi,fp8} vllm-as-shipped \
    135m-{bf16,cpu} pythia{,-peers,-cpu} 360m 3b fitted faults needles lambada
for run; do
    case $run in
    135m-ours) score $small 4 --format={k8v8,k8v4,k4v4,k3.5v2.5,k3v3,k2.5v2} ;;
    135m-leads) score $small 4 --format={k3v2,k2.5v2+page=32,k2.5v2+window=128} ;;
    135m-paper) score $small 4 --format=paper-{mse2,mse3,mse4,mse4$exact,qjl3,qjl4} ;;
    135m-vllm) score $small 4 --format=vllm-{4bit,4bit$exact,k3v4,3bit,k8v4} ;;
    135m-turbo) score $small 4 --format=turbo{2,2-boundary-v,3,3$exact,4} ;;
    135m-q4) score $small 4 --format=q4_0{,-rotated} ;;
    135m-q8) score $small 4 --format=q8_0-rotated ;;
    135m-polar) score $small 4 --format=polar ;;
    135m-outlier) score $small 4 --format=paper-outlier ;;
    135m-kivi) score $small 4 --format=kivi{2,4} ;;
    135m-fp8) score $small 4 --format=fp8 ;;
    vllm-as-shipped) score $small 4 --exact-prompt --format=vllm-4bit-boundary ;;
    135m-bf16) dtype=bf16 score $small 4 --format=k4v4 ;;
    135m-cpu) device=cpu score $small 4 --format=k4v4 ;;
    pythia) score $pythia 8 --format={k8v8,k8v4,k4v4,k2.5v2,vllm-4bit} ;;
    pythia-peers) score $pythia 8 --format={fp8,kivi4} ;;
    pythia-cpu) device=cpu score $pythia 8 --format=k4v4 ;;
    360m) score HuggingFaceTB/SmolLM2-360M-Instruct 4 --format={k4v4,k3.5v2.5,k2.5v2,vllm-4bit} ;;
    3b) device=cpu context=1024 score HuggingFaceTB/SmolLM3-3B 1 --format={k4v4,k2.5v2} ;;
    fitted) score $small 4 --fit-bits 3.2 --out fitted.toml ;;
    faults) ${KEY_FAULTS:-cargo xtask run --features cuda --example key_faults --} $small "$text" 4 "$device" >faults.json ;;
    needles)
        evaluate $small --dtype f32 --text "$text" --needle --tasks single,keys,values,variables --questions 200 \
            --lengths 1K,2K --format={k4v4,k2.5v2,paper-mse4,vllm-4bit}
        ;;
    lambada) evaluate $small --dtype f32 --last-word "$lambada" --format={k4v4,k2.5v2,paper-mse4,vllm-4bit} ;;
    *) echo "unknown run $run" >&2 && exit 2 ;;
    esac
done

#!/usr/bin/env bash
# Measures what docs/quality.md shows: run.sh TEXT [RUN]... Then report.py rewrites its tables.
set -euo pipefail
text="$(realpath "$1")"
shift
cd "$(dirname "$0")/results"

exact=+sinks=4+window=16
main=(k4v4 k3.5v2.5 k2.5v2 vllm-4bit vllm-4bit$exact turbo3)
all=(
    "${main[@]}" k8v8 k8v4 k3v3 paper-mse{2,3,4} paper-qjl{3,4} paper-outlier
    vllm-{4bit-boundary,k3v4,3bit,k8v4} turbo{2,2-boundary,4} polar q8_0 q4_0
    {paper-mse4,paper-qjl4,vllm-3bit,turbo3,turbo2,polar,q4_0}$exact
    k3v2 k2.5v2+page=32 k2.5v2+window=128
)

evaluate() {
    ${TURBOQUANT:-cargo run --release --} eval --json --device cpu --text "$text" \
        --model "HuggingFaceTB/$1" "${@:2}" >"$run.json"
}

[ $# -gt 0 ] || set -- 135m-1024 135m-4096 360m-1024 360m-4096 3b-1024 fitted chase-1024 chase-4096 needle
for run; do
    case $run in
    135m-1024) evaluate SmolLM2-135M-Instruct --context 1024 --windows 4 "${all[@]/#/--format=}" ;;
    135m-4096) evaluate SmolLM2-135M-Instruct --context 4096 --windows 1 "${all[@]/#/--format=}" ;;
    360m-1024) evaluate SmolLM2-360M-Instruct --context 1024 --windows 4 "${main[@]/#/--format=}" ;;
    360m-4096) evaluate SmolLM2-360M-Instruct --context 4096 --windows 1 "${main[@]/#/--format=}" ;;
    3b-1024) evaluate SmolLM3-3B --context 1024 --windows 1 --format={k4v4,k2.5v2,k2.5v2+window=128,vllm-4bit} ;;
    fitted) evaluate SmolLM2-135M-Instruct --context 1024 --windows 4 --fit-bits 3.1 --out fitted.toml ;;
    chase-*)
        sed -E 's/"(k[^"]+)"/"\1+window=128"/' fitted.toml >fitted-window-128.toml
        evaluate SmolLM2-135M-Instruct --context "${run#*-}" --windows $((4096 / ${run#*-})) --format=fitted{,-window-128}.toml
        ;;
    needle) evaluate SmolLM2-135M-Instruct --needle --lengths 512,2K --depths 0,25,50,75 --format={k4v4,k2.5v2,vllm-4bit,turbo2} ;;
    *) echo "unknown run $run" >&2 && exit 2 ;;
    esac
done

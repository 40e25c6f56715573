#!/bin/sh
# Measures the one-sided reference results: sh reports/onesided.sh [FOLDER]
set -eu
out=${1:-reports/reference}
bench="python -m workbench bench"
both="--transport direct,proxy --samples 7"
paths="--source device,host --destination device,host"
ring="--sharing thread,cta,gpu --skip_credit_check false,true"

$bench put_latency $both $paths $ring --nbytes 8,1024,65536 --out "$out/put_latency.json"
for name in get_latency signal_latency ping_pong; do
  $bench $name $both $paths --nbytes 8 --out "$out/$name.json"
done
$bench put_bandwidth $both --nbytes 65536,1048576,4194304,16777216,67108864,268435456 \
  --out "$out/put_bandwidth.json"
$bench message_rate $both $ring $paths --nbytes 8 --iterations 2 \
  --out "$out/message_rate.json"

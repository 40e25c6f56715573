# By area, the arguments of `wb.sweep` for each reference result. `measure.py` runs them.
# A result is named after its experiment, unless it gives one. The mode is in_context by default.

comparison:
  all_reduce_rmsnorm:
    <<: &as_peers_run {ranks: [2, 4, 8], streams: per-rank, samples: 9}
    hidden: 7168
    tokens: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048]
  all_reduce_rmsnorm_4096:
    <<: *as_peers_run
    experiment: all_reduce_rmsnorm
    hidden: 4096
    tokens: [1, 2, 4, 8, 16, 32, 64, 128, 256]
    contenders: [workbench, sglang]
  helix_all_to_all: &helix
    <<: *as_peers_run
    dim: [128, 512]
    entries: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
    calls: 20
    contenders: [workbench, workbench/registered, flashinfer]
  moe_exchange:
    <<: *as_peers_run
    model: deepseek-v3
    tokens: [1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096]
    contenders: [workbench, workbench/out-of-place, flashinfer, flashinfer/sentinel]

collectives:
  one_launch:
    experiment: all_reduce_rmsnorm
    ranks: [2, 4, 8]
    tokens: 1
    hidden: 7168
    streams: one
    contenders: [workbench]
  batch_invariant:
    experiment: all_reduce_rmsnorm
    ranks: [2, 8]
    tokens: [1, 16, 128, 2048]
    hidden: 7168
    contenders: [workbench, workbench/batch-invariant]
  all_reduce_peers:
    <<: *as_peers_run
    experiment: all_reduce
    tokens: [1, 16, 1024]
    hidden: 7168
    calls: 20
    contenders: [workbench, workbench/registered, sglang, flashinfer/vllm, nccl/shared-gpu]
  all_reduce: &messages
    ranks: [2, 4, 8]
    bytes: [1024, 4096, 16384, 65536, 262144, 1048576, 4194304, 16777216, 67108864]
    samples: 7
    contenders: [workbench, workbench/registered, torch]
  all_gather: *messages
  all_to_all: *messages
  broadcast: *messages
  reduce_scatter: {<<: *messages, contenders: [workbench, torch]}
  # A sample's launches fit in the driver's queue.
  host_cost: {ranks: [1, 2, 4, 8], tokens: 1, hidden: 7168, mode: eager, calls: 100, samples: 31}

helix:
  helix_reduce:
    <<: *helix
    entries: [1, 4, 16, 64, 256, 1024, 4096]
    contenders: [workbench, workbench/unfused, flashinfer/fused, flashinfer/then-merge]
  helix_channels:
    experiment: helix_all_to_all
    ranks: 8
    entries: [1, 16, 256, 4096]
    channels: [0, 1, 2, 4, 8, 16, 32]
    streams: per-rank
    calls: 20
    samples: 5
    contenders: [workbench]

moe:
  moe_gate:
    <<: &deepseek {model: deepseek-v3, samples: 9}
    ranks: 1
    tokens: [1, 4, 16, 64, 128, 256, 1024, 4096]
    streams: per-rank
    calls: 40
  moe_skew:
    <<: *deepseek
    experiment: moe_exchange
    ranks: 8
    tokens: [1, 4, 16, 128, 1024]
    routing: [uniform, zipf, "zipf:1.5", hot]
    streams: per-rank
    contenders: [workbench]
  moe_stages: {<<: *deepseek, ranks: 8, tokens: [1, 16, 128], routing: [uniform, zipf], calls: 10}
  moe_layer: &layer
    ranks: [1, 8]
    model: [qwen3-30b-a3b, gpt-oss-120b, deepseek-v3]
    tokens: [1, 4, 16]
    weights: [bfloat16, fp8]
    calls: 4
    samples: 5
  moe_layer_large:
    <<: *layer
    experiment: moe_layer
    ranks: 1
    tokens: [128, 256, 512, 4096]
    samples: 3
    contenders: [workbench, torch]

fusions:
  all_reduce_rmsnorm_fp8: {<<: *deepseek, ranks: [2, 8], tokens: [1, 4, 16, 64, 1024]}
  moe_exchange_rmsnorm: {<<: *deepseek, ranks: [2, 8], tokens: [1, 4, 8, 16, 64, 256]}
  moe_gate_route: {<<: *deepseek, ranks: [1, 8], tokens: [1, 8, 16, 64, 128], calls: 40}

balance:
  expert_route: &ids {ranks: [1, 8], tokens: [1, 64, 128, 256, 1024, 8192], calls: 10, samples: 11}
  expert_statistics: {<<: *ids, ranks: 1, tokens: [1, 128, 2048, 2100, 8192, 262144]}
  balanced_step: {ranks: [1, 8], tokens: [1, 16, 128], calls: 16, samples: 41}

onesided:
  get_latency: &paths
    <<: &transports {transport: [direct, proxy], samples: 7, mode: graph}
    source: [device, host]
    destination: [device, host]
    nbytes: 8
  signal_latency: *paths
  ping_pong: *paths
  put_latency: &rings
    <<: *paths
    sharing: [thread, cta, gpu]
    skip_credit_check: [false, true]
    nbytes: [8, 1024, 65536]
  message_rate: {<<: *rings, nbytes: 8, iterations: 2}
  put_bandwidth: {<<: *transports, nbytes: [65536, 1048576, 4194304, 16777216, 67108864, 268435456]}

layers:
  norm: &rows
    tokens: [1, 16, 128, 1024, 16384]
    hidden: 4096
    samples: 11
    contenders: [workbench, torch.compile, torch]
  activation: *rows
  softmax: *rows
  rope_write: *rows
  quantize: {<<: *rows, scales: [token, group]}
  decode_step:
    ranks: [1, 2, 4]
    model: [llama, qwen3_moe, deepseek_v3]
    size: large
    requests: 16
    length: 512
    mode: graph

"""What compiles, for a GPU and for the emulator, and what the emulator finds in the PTX."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.runtime.cpu.backend import host_program
from workbench.runtime.cuda.compiler import build_cubin
from workbench.runtime.jit import nvrtc
from workbench.runtime.jit.source import read_kernel_file
from workbench.runtime.jit.variant import Variant


def variant(text, **options):
    return Variant(wb.Kernel(text, **options).parsed, (("T", torch.float32),), (), 2, 32, 1, 0)


def ptx_of(made, specialised=True):
    return made.ptx(made.ranks, specialised=specialised, timeline=False).read_text()


LIBRARIES = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cstdint>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda_fp8.h>
#include <cuda_pipeline.h>
namespace cg = cooperative_groups;

template <class Element, int COUNT>
struct Tile {
  Element at[COUNT];
};
template <int BY>
__device__ unsigned rotated(unsigned word) {
  asm("shf.l.wrap.b32 %0, %0, %0, %1;" : "+r"(word) : "n"(BY));
  return word;
}

__global__ void everything(wb::Comm comm, const T* x, int64_t* total, uint8_t* out) {
  __shared__ Tile<T, 32> tile;
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  const cg::thread_block block = cg::this_thread_block();
  if (block.thread_rank() == 0) init(&barrier, block.size());
  block.sync();
  __pipeline_memcpy_async(tile.at + threadIdx.x, x + threadIdx.x, sizeof(T));
  __pipeline_commit();
  __pipeline_wait_prior(0);
  barrier.arrive_and_wait();
  const int sum = cg::reduce(cg::tiled_partition<32>(block), int(tile.at[0]), cg::plus<int>());
  cuda::atomic_ref<int64_t, cuda::thread_scope_system>(*total).fetch_add(
      rotated<3>(sum), cuda::memory_order_release);
  atomicAdd(total + 1, 1);
  out[threadIdx.x] = __nv_fp8_e4m3(tile.at[1]).__x;
  comm.store(0, comm.buffer<uint64_t>(), uint64_t(sum));
}
"""


def test_nvidias_libraries_templates_and_inline_ptx_compile_for_both_backends():
    made = variant(LIBRARIES)
    assert build_cubin(made, 90, 2, 2).read_bytes().startswith(b"\x7fELF")
    ptx = ptx_of(made, specialised=False)
    for instruction in (
        *(r"shf\.l\.wrap", r"cp\.async", r"mbarrier\.init", r"redux\.sync\.add"),
        *(r"atom\.add\.release\.sys", r"cvt\.rn\.satfinite\.e4m3x2"),
    ):
        assert re.search(instruction, ptx)


def each(pattern, names):
    return "".join(pattern.replace("@", name) + "\n" for name in names.split())


def test_cudas_everyday_names_need_no_include():
    body = each(
        "f[0] += @f(f[1]); d[0] += @(d[1]);",
        "sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tan tanh erf fabs floor ceil trunc rint "
        "round",
    )
    body += each("f[0] += @f(f[1], f[2]); d[0] += @(d[1], d[2]);", "pow fmin fmax fmod copysign")
    body += each("f[0] += @(f[1]);", "__expf __logf __log2f __sinf __cosf __frcp_rn abs")
    body += each("f[0] += @(f[1], f[2]);", "__fdividef __fadd_rn __fmul_rn __fdiv_rn")
    body += each("i[0] += @(f[1]);", "isnan isinf isfinite __float_as_int __float_as_uint")
    body += each("i[0] += @(i[1]);", "__popc __popcll __ffs __clz __int_as_float __uint_as_float")
    body += each("i[0] += __syncthreads_@(i[1]);", "count or and")
    body += each("i[0] += __@_sync(~0u, i[1]);", "ballot any all")
    body += each("l[0] += __@_sync(~0u, l[1], 1);", "shfl shfl_xor shfl_up shfl_down")
    body += each("l[0] += __@(l + 1);", "ldg ldcg ldcs") + each("__@(f, 1.f);", "stcg stcs")
    body += each("__@();", "syncthreads syncwarp threadfence threadfence_block threadfence_system")
    body += each(
        "atomic@(i, 1); atomic@(l, i[1]); atomic@((uint64_t*)l, 1);",
        "Add Sub Exch Min Max And Or Xor",
    )
    body += each("l[0] = @(l[1], i[0]) + @(f[0], 1) + @(sizeof(T), i[0]);", "min max")
    body += each(
        "i[0] += make_@2(1, 2).y + make_@3(1, 2, 3).z + make_@4(1, 2, 3, 4).w;",
        "char uchar short ushort int uint longlong ulonglong float double",
    )
    body += each(
        """{ auto h = __float2@(f[0]) * __float2@_rn(f[1]) / __ushort_as_@(i[0]);
             h += __hfma(__hadd(h, h), __hsub(h, h), __hmin(__hmul(h, h), __hmax(h, h)));
             auto p = make_@2(h, h) + __floats2@2_rn(1, 2) - __float22@2_rn({f[0], f[1]});
             p = __hadd2(__hsub2(p, p), __hmul2(p, p));
             f[0] = __@2float(h) + __@22float2(p).x + __low2float(p) + __high2float(p);
             i[0] = __@_as_ushort(h); }""",
        "half bfloat16",
    )
    body += """
        half2 a; nv_bfloat162 b; half c; nv_bfloat16 e; size_t size = warpSize; ptrdiff_t gap = 1;
        atomicInc((unsigned*)i, 9); atomicDec((unsigned*)i, 9); atomicAdd(f, 1); atomicAdd(d, 1);
        atomicCAS(i, 0, 1); atomicCAS(l, 0, 1);
        sincosf(f[0], f + 1, f + 2);
        d[0] = fma(d[0], d[1], d[2]) + fmaf(f[0], f[1], f[2]) + __longlong_as_double(clock64());
        l[0] = __double_as_longlong(d[0]) + __umulhi(i[0], i[1]);
        i[0] = __funnelshift_r(i[0], i[1], 3) + __byte_perm(i[0], i[1], 0x1234);
        memcpy(f, d, size); memset(f, 0, size + gap); __nanosleep(10);
        assert(i[0] > table[1]);
        if (i[1]) printf("%d\\n", i[2]); else __trap();
    """
    made = variant(
        "__constant__ __align__(8) int table[2] = {1, 2};\n"
        f"__global__ void k(float* f, double* d, int* i, int64_t* l) {{\n{body}}}"
    )
    assert all(name in ptx_of(made) for name in ("vprintf", "__assertfail", "atom.global.min.s64"))


def test_a_kernels_own_overloads_come_before_ours():
    own = """
    __device__ long atomicAdd(long* at, long value) { return *at = 4711; }
    __device__ long min(long a, int b) { return 4712; }
    __global__ void k(long* x) { atomicAdd(x, 1); x[1] = min(x[2], 1); }
    """
    assert all(number in ptx_of(variant(own)) for number in ("4711", "4712"))


SEND = """__global__ void send(wb::Comm comm, int peer) {
  comm.store(peer, comm.buffer<int>() + threadIdx.x, 1);
}"""


def test_one_generic_build_serves_all_shapes():
    first = variant(SEND)
    second = replace(first, ranks=5, threads=64, constants=(("peer", 1),))
    generic, specialised = (
        {made.ptx(made.ranks, specialised=flag, timeline=False) for made in (first, second)}
        for flag in (False, True)
    )
    assert (len(generic), len(specialised)) == (1, 2)


def test_assertions_are_in_the_emulators_builds_only():
    text = b"wb: names rank %ld in a group of %ld"
    assert ", ".join(map(str, text)) in ptx_of(variant(SEND))
    assert text not in build_cubin(variant(SEND), 90, 2, 1).read_bytes()


def test_lines_lead_from_a_verb_back_to_the_users_file(tmp_path, monkeypatch):
    (folder := tmp_path / "größe").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path))
    ptx = ptx_of(variant(SEND, file="cell_7", first_line=10))
    files = {name: number for number, name in re.findall(r'\.file\s+(\d+) "(.*?)"', ptx)}
    assert re.search(rf"\.loc\s+{files['device/comm.cuh']} .*inlined_at {files['cell_7']} 11 ", ptx)


@pytest.mark.parametrize("name", ["echo", "proxy", "weight_mover"])
def test_a_host_thread_compiles_to_a_kernel(name):
    file = f"host/{name}.cpp"
    ptx = host_program(file, "#include <cstring>\n" + read_kernel_file(file)).module.ptx
    wanted = ".entry wb_host_thread(", "wb_next_step", "ld.acquire.sys", "st.release.sys", file
    assert all(part in ptx for part in wanted)


def test_without_libcuxx_the_error_says_what_to_install(monkeypatch):
    found = nvrtc.toolkit()
    if Path(found.runtime.folder, "cuda/atomic").exists():
        pytest.skip("this toolkit keeps libcu++ among the runtime's headers")
    monkeypatch.setattr(nvrtc, "toolkit", lambda: replace(found, cccl=None))
    with pytest.raises(wb.CompileError, match=r"libcu\+\+.*pip install"):
        ptx_of(variant("#include <cuda/atomic>\n" + SEND))

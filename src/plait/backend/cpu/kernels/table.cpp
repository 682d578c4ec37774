#include "plait/backend/backend.h"
#include "plait/backend/cpu/kernels/blocking.h"
#include "plait/backend/cpu/kernels/kernels.h"
#include "plait/backend/cpu/kernels/kv_pages.h"
#include "plait/core/system.h"
#include "plait/core/threads.h"

namespace plait::cpu::PLAIT_ISA {

// constinit: nothing compiled for this instruction set may run before the CPU has been checked.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
extern constinit const Backend kBackend{
    .name = PLAIT_ISA_NAME,
    .device = Device::cpu,
    .allocate = allocate_host,
    .available_memory = [] { return Machine().available_memory(); },
    .copy = copy,
    .run = [](const Stream& stream, FunctionRef<void()> body) { with_threads(stream.threads, body); },
    .packed_bytes = packed_bytes,
    .matmul_variants = kBlockings.size(),
    .page_tokens = kPageTokens,
    .page_bytes = page_bytes,
    .pack = pack,
    .widen = widen,
    .matmul = matmul,
    .embed = embed,
    .gather = gather,
    .norm = norm,
    .rope_table = rope_table,
    .rope = rope,
    .store_kv = store_kv,
    .attention = attention,
    .select = select,
    .measure_read_bandwidth = measure_read_bandwidth,
    .measure_peak_rate = measure_peak_rate,
};

}  // namespace plait::cpu::PLAIT_ISA

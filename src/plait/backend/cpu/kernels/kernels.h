#pragma once

// The entries of this instruction set's back end. operands.h says what each computes.

#include "plait/backend/operands.h"

namespace plait::cpu::PLAIT_ISA {

// packing.cpp
int64_t packed_bytes(const PackedMatrix& matrix);
void pack(const PackArgs& args);
void embed(const EmbedArgs& args);

// matmul.cpp
void matmul(const MatmulArgs& args);

// rows.cpp
void copy(void* destination, const void* source, int64_t bytes);
void widen(const TensorView& source, const TensorView& out);
void gather(const GatherArgs& args);
void norm(const NormArgs& args);
void rope_table(const RopeTableArgs& args);
void rope(const RopeArgs& args);

// kv_pages.cpp
int64_t page_bytes(const KvPages& pages);
void store_kv(const StoreKvArgs& args);

// attention.cpp
void attention(const AttentionArgs& args);

// select.cpp
void select(const SelectArgs& args);

// limits.cpp
double measure_read_bandwidth();
double measure_peak_rate(DType dtype);

}  // namespace plait::cpu::PLAIT_ISA

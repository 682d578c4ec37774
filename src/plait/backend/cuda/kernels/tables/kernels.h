#pragma once

// The embedding tables' kernels. `DeviceTables` says what each computes.

#include "plait/backend/interface/device_tables.h"

namespace plait::cuda {

void find_ids(const ResidentRows& rows, const IdBatch& batch, const IdSearch& search);
void report_ids(const IdBatch& batch, const IdReport& report);
void assign_slots(const IdBatch& batch, const uint32_t* slots);
void mark_found(const IdBatch& batch, bool* found);

void weigh_ids(const IdBatch& batch, const TensorView& given, bool mean, const TensorView& mask, float* weights);
void pool_rows(const PoolRowsArgs& args);

int64_t gradient_scratch_bytes(int64_t ids, int64_t width);
void sum_gradients(const IdBatch& batch, const SumGradientsArgs& args);
void merge_gradients(const MergeGradientsArgs& args);
void square_gradients(const GradientRows& gradients, int64_t count, double* squares);
void apply_gradients(const ResidentRows& rows, const GradientRows& gradients, int64_t count, float scale,
                     const UpdateRule& rule);

void index_slots(const ResidentRows& rows);
void vacate_coldest(const ResidentRows& rows, int64_t first, int64_t window, uint64_t time, int64_t count,
                    uint32_t* out);
void vacate_slots(const ResidentRows& rows, const uint32_t* slots, int64_t count, uint32_t* out);
void list_changed_slots(const ResidentRows& rows, int64_t first, int64_t count, uint32_t* out);
void pack_rows(const ResidentRows& rows, const RowParcel& parcel);
void occupy_slots(const ResidentRows& rows, const RowParcel& parcel, const uint32_t* vacant, uint64_t stamp);
void unpack_rows(const ResidentRows& rows, const RowParcel& parcel);

}  // namespace plait::cuda

#pragma once

// From what a caller asks to a job that the model can run, or to an error that says why not.

#include <memory>
#include <optional>

#include "plait/generate/job.h"
#include "plait/generate/model.h"

namespace plait {

/// Checks all that does not depend on the prompt.
void check_options(const Model& model, const GenerateOptions& given);

std::shared_ptr<Job> make_generating_job(const Model& model, TokenIds input, const GenerateOptions& given);
std::shared_ptr<Job> make_scoring_job(const Model& model, TokenIds tokens, std::optional<int64_t> first);

}  // namespace plait

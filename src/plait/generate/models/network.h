#pragma once

#include <optional>

#include "plait/generate/checkpoint/family_tokens.h"
#include "plait/generate/layers/stack.h"

namespace plait {

/// x = norm(activation(dense(x))), before the head.
struct HeadTransform {
  Linear dense;
  Activation activation = Activation::none;
  std::optional<Norm> norm{};
};

/// A transformer that generates. A family is a function that fills this in from a checkpoint.
struct Network {
  std::optional<Stack> encoder;
  Stack decoder;
  std::optional<HeadTransform> head_transform;
  Linear head;
  std::optional<float> logit_softcap;  // logits = cap·tanh(logits / cap)

  /// A prefix language model: all tokens of the prompt but its last see each other.
  bool bidirectional_prompt = false;
  FamilyTokens tokens;

  void for_each_linear(LinearVisitor visit) {
    if (encoder) {
      for (Sublayer& sublayer : encoder->sublayers) {
        sublayer.block->for_each_linear([&](Linear& linear, MatmulUse) { visit(linear, MatmulUse::source); });
      }
    }
    for (Sublayer& sublayer : decoder.sublayers) sublayer.block->for_each_linear(visit);
    if (decoder.embeddings.per_layer) visit(decoder.embeddings.per_layer->projection, MatmulUse::token);
    if (decoder.embeddings.projection) visit(*decoder.embeddings.projection, MatmulUse::token);
    if (decoder.embeddings.hidden_input) visit(decoder.embeddings.hidden_input->projection, MatmulUse::token);
    if (head_transform) visit(head_transform->dense, MatmulUse::output);
    visit(head, MatmulUse::output);
  }
};

}  // namespace plait

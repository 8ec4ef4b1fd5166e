// A row's loss, from its targets t after smoothing, the class weights w and its mass m:
//
//   loss = m structure_weight K - sum over labels j of w[j] t[j] ln P(j)
#pragma once

#include "../problem.h"
#include "likelihood.h"

namespace mf {

constexpr int32_t kSkipped = -1;  // in place of the label of a row that does not count

MF_INLINE float class_weight(const Target& target, int64_t label) {
  return target.weight ? target.weight[label] : 1.f;
}

// What a row adds to the denominator of the mean.
MF_INLINE float mass_of(const Target& target, int32_t label) {
  return label == kSkipped ? 0.f : target.labels ? class_weight(target, label) : 1.f;
}

// w[j] t[j], from the target as `given`.
template <class F>
MF_INLINE F label_weight(const Target& target, int64_t label, F given, float classes) {
  return class_weight(target, label) * ((1.f - target.smoothing) * given + target.smoothing / classes);
}

// `log_likelihood` is the weighted sum over the labels.
template <class F>
MF_INLINE F row_loss(const Elbo& elbo, F log_likelihood, F mass, F structure) {
  return elbo.sign * (weighted(mass, elbo.structure.weight * structure) - log_likelihood);
}

// The gradient of `scale` times the loss in a soft target. An impossible label sends none.
template <class F>
MF_INLINE F target_gradient(const Target& target, int64_t label, F scale, F log_likelihood) {
  float weight = (1.f - target.smoothing) * class_weight(target, label);
  return select(log_likelihood == -kInfinity, F(0.f), -scale * weight * log_likelihood);
}

}  // namespace mf

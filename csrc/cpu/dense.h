// The jobs that need every label's likelihood, in full generality: the transition product, and the loss for
// soft or smoothed targets where soft.h cannot serve. They take two passes, and any input may have a
// gradient.
#pragma once

#include "draws.h"

namespace mf::MF_ISA {

// Runs a pass over all tiles.
class Dense {
  const Elbo& elbo_;
  const Model& model_;
  const Layout& support_;
  const float *s_, *log_s_;
  Team team_;
  int parts_;

  MF_INLINE Vec coefficient(int64_t label, Vec given) const {
    return label_weight(elbo_.target, label, given, float(support_.classes));
  }

  // Calls body(tile, targets, the rows' K, the thread's sums), which returns the gradient in K.
  template <class Body>
  std::vector<Sums> each_dense_tile(const Gradients* out, Tallies* tallies, Body body) {
    bool per_sample = model_.transition.per_sample;
    bool tallied = out && out->theta;
    if (tallied && !per_sample) tallies->resize(parts_);
    std::vector<Sums> sums(parts_);
    team_.run(parts_, [&](int part) {
      auto run = [&](auto cells, TileDraws* draws, float* tally) {
        DenseTile<decltype(cells)> tile(model_, cells, out != nullptr);
        each_tile(share(model_.rows, part, parts_), [&](int64_t first, int size) {
          TileTargets targets(elbo_.target, support_.classes, first, size);
          Vec structure =
              draws ? draws->load_rows(targets.rows, out ? StructureTerm{} : elbo_.structure) : 0.f;
          tile.load_rows(targets.rows);
          Vec scale = body(tile, targets, structure, sums[part]);
          if (tally) tallies->added(part, size);
          if (draws && tallied) draws->write_gradient(out->theta, targets.rows, elbo_.structure, scale);
        });
      };
      if (per_sample) {
        TileDraws draws(model_.transition, tallied);
        return run(draws.cells(), &draws, nullptr);
      }
      float* tally = tallied ? tallies->start(part) : nullptr;
      run(SharedCells{s_, log_s_, tally}, nullptr, tally);
    });
    return sums;
  }

  // square(first label, labels, take) calls take(label, gradient in its ln P) for each, and gets its
  // likelihood back.
  template <class Tile, class Square>
  void differentiate(Tile& tile, Rows rows, const Gradients& out, Sums& sums, Square square) {
    Total kept;
    each_square(support_.classes, [&](int64_t begin, int width) {
      Vec kept_here = 0.f, leak_here = 0.f;
      square(begin, width, [&](int64_t label, Vec weight) MF_LAMBDA {
        Likelihood<Vec> l = tile.differentiate(label, weight);
        kept_here += weight * l.kept;
        leak_here += weight * l.leak_slope;
        return l;
      });
      kept += kept_here;
      sums.grad_leak += leak_here;
    });
    if (out.logits) tile.write_gradient(out.logits, rows, kept.lanes());
  }

 public:
  Dense(Team team, const Elbo& elbo, const Saved& saved)
      : elbo_(elbo),
        model_(elbo.model),
        support_(model_.transition.support),
        s_(saved.s),
        log_s_(saved.log_s),
        team_(team),
        parts_(team.parts(model_.rows * (6 * support_.classes + support_.nnz),
                          (model_.rows + kLanes - 1) / kLanes)) {}

  void product_forward(const Matrix& out) {
    each_dense_tile(nullptr, nullptr, [&](auto& tile, const TileTargets& targets, Vec, Sums&) {
      each_square(support_.classes, [&](int64_t begin, int width) {
        Vec square[kLanes];
        for (int i = 0; i < width; ++i) square[i] = tile.log_likelihood(begin + i);
        write_square(out, targets.rows, begin, width, square);
      });
      return Vec(0.f);
    });
  }

  std::vector<Sums> product_backward(const Matrix& grad_output, const Gradients& out, Tallies& tallies) {
    return each_dense_tile(&out, &tallies, [&](auto& tile, const TileTargets& targets, Vec, Sums& sums) {
      differentiate(tile, targets.rows, out, sums, [&](int64_t begin, int width, auto take) {
        Vec square[kLanes];
        read_square(grad_output, targets.rows, begin, width, square);
        for (int i = 0; i < width; ++i) take(begin + i, square[i]);
      });
      return Vec(0.f);
    });
  }

  std::vector<Sums> loss_forward(const Outputs& out) {
    return each_dense_tile(
        nullptr, nullptr, [&](auto& tile, const TileTargets& targets, Vec structure, Sums& sums) {
          Total total;
          each_square(support_.classes, [&](int64_t begin, int width) {
            Vec given[kLanes], sum = 0.f;
            targets.read(begin, width, given);
            for (int i = 0; i < width; ++i)
              sum += weighted(coefficient(begin + i, given[i]), tile.log_likelihood(begin + i));
            total += sum;
          });
          Vec log_likelihood = select(targets.counted(), total.lanes(), 0.f);
          Vec loss = row_loss(elbo_, log_likelihood, targets.mass, structure + out.structure);
          out.add_losses(elbo_, targets.rows.first, targets.rows.size, loss, sums);
          return Vec(0.f);
        });
  }

  std::vector<Sums> loss_backward(GradOutput grad_output, const Gradients& out, Tallies& tallies) {
    return each_dense_tile(&out, &tallies, [&](auto& tile, const TileTargets& targets, Vec, Sums& sums) {
      Vec scale = targets.per_row([&](int64_t row) { return grad_output[row]; });
      differentiate(tile, targets.rows, out, sums, [&](int64_t begin, int width, auto take) {
        Vec given[kLanes];
        targets.read(begin, width, given);
        for (int i = 0; i < width; ++i) {
          Likelihood<Vec> l = take(begin + i, -scale * coefficient(begin + i, given[i]));
          if (out.target) given[i] = target_gradient(elbo_.target, begin + i, scale, l.log);
        }
        if (out.target) write_square(out.target, targets.rows, begin, width, given);
      });
      sums.grad_structure += scale * targets.mass;
      return scale * targets.mass;
    });
  }
};

}  // namespace mf::MF_ISA

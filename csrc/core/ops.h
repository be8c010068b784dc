// Maps an OpKind to its functor.
#pragma once

#include "core/pointwise_ops.h"
#include "core/pooling_ops.h"

namespace talu {

template <class Math, class Visit>
auto visit_op(OpKind op, Visit visit) {
  switch (op) {
    case OpKind::kTalu:
      return visit(PointwiseForward<Math, Addend::kNone>{});
    case OpKind::kTaluSaveInput:
      return visit(PointwiseForward<Math, Addend::kNone, true>{});
    case OpKind::kBiasTalu:
      return visit(PointwiseForward<Math, Addend::kBias>{});
    case OpKind::kAddTalu:
      return visit(PointwiseForward<Math, Addend::kTensor>{});
    case OpKind::kForwardBackward:
      return visit(PointwiseBackward<Math, Addend::kNone, true>{});
    case OpKind::kTaluBackward:
      return visit(PointwiseBackward<Math, Addend::kNone>{});
    case OpKind::kBiasTaluBackward:
      return visit(PointwiseBackward<Math, Addend::kBias>{});
    case OpKind::kAddTaluBackward:
      return visit(PointwiseBackward<Math, Addend::kTensor>{});
    case OpKind::kNormTalu:
      return visit(NormTaluForward<Math, false>{});
    case OpKind::kNormAddTalu:
      return visit(NormTaluForward<Math, true>{});
    case OpKind::kNormTaluBackward:
      return visit(NormTaluBackward<Math, false, GradPre::kRecomputed>{});
    case OpKind::kNormTaluBackwardStoreGrad:
      return visit(NormTaluBackward<Math, false, GradPre::kStored>{});
    case OpKind::kNormAddTaluBackward:
      return visit(NormTaluBackward<Math, true, GradPre::kStored>{});
    case OpKind::kFrozenNormTaluBackward:
      return visit(NormTaluBackward<Math, false, GradPre::kFrozen>{});
    case OpKind::kFrozenNormAddTaluBackward:
      return visit(NormTaluBackward<Math, true, GradPre::kFrozen>{});
    case OpKind::kGatedTalu:
      return visit(GatedForward<Math>{});
    case OpKind::kGatedTaluBackward:
      return visit(GatedBackward<Math>{});
    case OpKind::kTaluNorm:
      return visit(TaluNormForward<Math>{});
    case OpKind::kTaluNormBackwardReduce:
      return visit(TaluNormBackwardReduce<Math>{});
    case OpKind::kTaluNormBackwardElemt:
      return visit(TaluNormBackwardElemt<Math>{});
    case OpKind::kNormTaluPool:
      return visit(PoolForward<Math, NormTalu<Math, false>>{});
    case OpKind::kNormTaluPoolBackward:
      return visit(NormTaluPoolBackward<Math>{});
    case OpKind::kTaluNormPool:
      return visit(PoolForward<Math, TaluNorm<Math>>{});
    case OpKind::kTaluNormPoolBackwardReduce:
      return visit(TaluNormPoolBackwardReduce<Math>{});
    case OpKind::kTaluNormPoolBackwardElemt:
      return visit(TaluNormPoolBackwardElemt<Math>{});
  }
  __builtin_unreachable();
}

}  // namespace talu

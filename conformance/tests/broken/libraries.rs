//! Flaws in matrix multiply, and in what other libraries share with us.

use std::any::Any;

use symgpu_hal::raw::{Activation, MatmulAlgorithm, MatmulOperands, MatmulProblem};

use crate::flaw::*;

flaws! {
    AlphaIsIgnored caught by "matmul.1" {
        unsafe fn matmul(&self, on: RawStream, problem: &MatmulProblem, how: &MatmulAlgorithm, values: &MatmulOperands) -> Result<()> {
            let mut values = *values;
            values.alpha = 1.0;
            self.inner().matmul(on, problem, how, &values)
        }
    }

    BatchesEndAfterOne caught by "matmul.1" {
        unsafe fn matmul(&self, on: RawStream, problem: &MatmulProblem, how: &MatmulAlgorithm, values: &MatmulOperands) -> Result<()> {
            let mut problem = *problem;
            problem.batch = 1;
            self.inner().matmul(on, &problem, how, values)
        }
    }

    GeluIsRelu caught by "matmul.2" {
        unsafe fn matmul(&self, on: RawStream, problem: &MatmulProblem, how: &MatmulAlgorithm, values: &MatmulOperands) -> Result<()> {
            let mut problem = *problem;
            if problem.activation == Activation::Gelu {
                problem.activation = Activation::Relu;
            }
            self.inner().matmul(on, &problem, how, values)
        }
    }

    Tf32IsAlwaysOn caught by "matmul.3" {
        unsafe fn matmul(&self, on: RawStream, problem: &MatmulProblem, how: &MatmulAlgorithm, values: &MatmulOperands) -> Result<()> {
            let mut problem = *problem;
            problem.tf32 = true;
            self.inner().matmul(on, &problem, how, values)
        }
    }

    AdoptingMakesANewStream caught by "interop" {
        unsafe fn adopt_stream(&self, device: Ordinal, _: u64) -> Result<RawStream> {
            self.inner().create_stream(device, Priority::Normal)
        }
    }

    ForeignGraphsKeepNothing caught by "interop.4" {
        unsafe fn attach_to_capture(&self, _: RawStream, _: Box<dyn Any + Send>) -> Result<()> {
            Ok(())
        }
    }
}

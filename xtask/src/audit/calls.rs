//! Finds the calls, tail calls included, in one function's machine code.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};

pub enum Call {
    /// The address of the callee, or of the slot that holds it.
    To(u64),
    Indirect,
}

pub fn in_x86_code(code: &[u8], start: u64) -> Vec<Call> {
    let own = start..start + code.len() as u64;
    let call = |instruction: Instruction| match instruction.flow_control() {
        FlowControl::Call => Some(Call::To(instruction.near_branch_target())),
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
            Some(instruction.near_branch_target()).filter(|target| !own.contains(target)).map(Call::To)
        }
        FlowControl::IndirectCall | FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
            Some(Call::To(instruction.ip_rel_memory_address()))
        }
        // A jump through a register is how `match` is compiled, so only calls count here.
        FlowControl::IndirectCall => Some(Call::Indirect),
        _ => None,
    };
    Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter().filter_map(call).collect()
}

pub fn in_arm_code(code: &[u8], start: u64) -> Vec<Call> {
    const B: u32 = 0b00_0101;
    const BL: u32 = 0b10_0101;
    const BLR: u32 = 0xd63f_0000;
    const BLR_REGISTER: u32 = 0x1f << 5;
    let own = start..start + code.len() as u64;
    let call = |(&bytes, address): (&[u8; 4], u64)| {
        let word = u32::from_le_bytes(bytes);
        // The low 26 bits are a signed distance in words.
        let target = address.wrapping_add_signed(i64::from((word << 6).cast_signed() >> 4));
        match word >> 26 {
            BL => Some(Call::To(target)),
            B if !own.contains(&target) => Some(Call::To(target)),
            _ => (word & !BLR_REGISTER == BLR).then_some(Call::Indirect),
        }
    };
    code.as_chunks().0.iter().zip(own.clone().step_by(4)).filter_map(call).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arm_calls_and_tail_calls_count_and_loops_do_not() {
        // nop; b .-4; bl .+16; blr x8; b .-32; ret
        let words = [0xd503_201f_u32, 0x17ff_ffff, 0x9400_0004, 0xd63f_0100, 0x17ff_fff8, 0xd65f_03c0];
        let calls = in_arm_code(words.map(u32::to_le_bytes).as_flattened(), 0x1000);
        assert!(matches!(calls[..], [Call::To(0x1018), Call::Indirect, Call::To(0xff0)]));
    }
}

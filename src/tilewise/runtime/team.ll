; The CPU's helper threads. They live in this code, so that waking them needs no GIL.
;
; Each thread has a seat with a bell, which is a Python lock that others release. Seat 0 is the
; caller's. A thread that wakes rings two more, so that no thread makes many system calls.

; acquire, release, kernel, parameters, counter, scratch, scratch pitch, open seats, busy, seats
%Team = type { ptr, ptr, ptr, ptr, ptr, ptr, i64, i64, i64, [0 x %Seat] }
; bell, whether it has been rung, and the rest of two cache lines
%Seat = type { ptr, i64, [14 x i64] }

define internal void @ring(ptr %team, i64 %seat) nounwind {
  %rung = getelementptr %Team, ptr %team, i64 0, i32 9, i64 %seat, i32 1
  %before = atomicrmw xchg ptr %rung, i64 1 seq_cst
  %silent = icmp eq i64 %before, 0
  br i1 %silent, label %sound, label %done
sound:
  %at = getelementptr %Team, ptr %team, i64 0, i32 9, i64 %seat, i32 0
  %bell = load ptr, ptr %at
  %release_at = getelementptr %Team, ptr %team, i64 0, i32 1
  %release = load ptr, ptr %release_at
  call void %release(ptr %bell)
  br label %done
done:
  ret void
}

; Watches for a while before it sleeps: the launches of one call follow within microseconds.
define internal void @listen(ptr %team, i64 %seat) nounwind {
start:
  %rung = getelementptr %Team, ptr %team, i64 0, i32 9, i64 %seat, i32 1
  br label %watch
watch:
  %patience = phi i64 [ 60000, %start ], [ %less, %watch ]
  %less = sub i64 %patience, 1
  %now = load atomic volatile i64, ptr %rung monotonic, align 8
  %silent = icmp eq i64 %now, 0
  %patient = icmp ne i64 %less, 0
  %again = and i1 %silent, %patient
  br i1 %again, label %watch, label %sleep
sleep:
  %at = getelementptr %Team, ptr %team, i64 0, i32 9, i64 %seat, i32 0
  %bell = load ptr, ptr %at
  %acquire = load ptr, ptr %team
  call i32 %acquire(ptr %bell, i32 1)
  store atomic i64 0, ptr %rung seq_cst, align 8
  ret void
}

define internal void @ring_next(ptr %team, i64 %seat, i64 %open) nounwind {
  %twice = shl i64 %seat, 1
  %first = add i64 %twice, 1
  %second = add i64 %twice, 2
  %has_first = icmp slt i64 %first, %open
  br i1 %has_first, label %one, label %done
one:
  call void @ring(ptr %team, i64 %first)
  %has_second = icmp slt i64 %second, %open
  br i1 %has_second, label %two, label %done
two:
  call void @ring(ptr %team, i64 %second)
  br label %done
done:
  ret void
}

define void @team_serve(ptr %team, i64 %seat) nounwind {
  %kernel_at = getelementptr %Team, ptr %team, i64 0, i32 2
  %parameters_at = getelementptr %Team, ptr %team, i64 0, i32 3
  %counter_at = getelementptr %Team, ptr %team, i64 0, i32 4
  %scratch_at = getelementptr %Team, ptr %team, i64 0, i32 5
  %pitch_at = getelementptr %Team, ptr %team, i64 0, i32 6
  %open_at = getelementptr %Team, ptr %team, i64 0, i32 7
  %busy_at = getelementptr %Team, ptr %team, i64 0, i32 8
  br label %idle
idle:
  call void @listen(ptr %team, i64 %seat)
  ; Counted before looking, so that `team_close` either waits for us or has been seen.
  atomicrmw add ptr %busy_at, i64 1 seq_cst
  %open = load atomic i64, ptr %open_at seq_cst, align 8
  %wanted = icmp slt i64 %seat, %open
  br i1 %wanted, label %work, label %leave
work:
  call void @ring_next(ptr %team, i64 %seat, i64 %open)
  %kernel = load ptr, ptr %kernel_at
  %parameters = load ptr, ptr %parameters_at
  %counter = load ptr, ptr %counter_at
  %scratch = load ptr, ptr %scratch_at
  %pitch = load i64, ptr %pitch_at
  %place = sub i64 %seat, 1
  %offset = mul i64 %place, %pitch
  %own = getelementptr i8, ptr %scratch, i64 %offset
  call i32 %kernel(ptr %parameters, ptr %own, ptr %counter, i64 9223372036854775807)
  br label %leave
leave:
  %busy = atomicrmw sub ptr %busy_at, i64 1 seq_cst
  %still_open = load atomic i64, ptr %open_at seq_cst, align 8
  %last = icmp eq i64 %busy, 1
  %closed = icmp eq i64 %still_open, 0
  %awaited = and i1 %last, %closed
  br i1 %awaited, label %report, label %idle
report:
  call void @ring(ptr %team, i64 0)
  br label %idle
}

; Sets the helpers in seats 1 to `seats` - 1 to work.
define void @team_open(
    ptr %team, ptr %kernel, ptr %parameters, ptr %counter, ptr %scratch, i64 %pitch, i64 %seats
) nounwind {
  %kernel_at = getelementptr %Team, ptr %team, i64 0, i32 2
  store ptr %kernel, ptr %kernel_at
  %parameters_at = getelementptr %Team, ptr %team, i64 0, i32 3
  store ptr %parameters, ptr %parameters_at
  %counter_at = getelementptr %Team, ptr %team, i64 0, i32 4
  store ptr %counter, ptr %counter_at
  %scratch_at = getelementptr %Team, ptr %team, i64 0, i32 5
  store ptr %scratch, ptr %scratch_at
  %pitch_at = getelementptr %Team, ptr %team, i64 0, i32 6
  store i64 %pitch, ptr %pitch_at
  %open_at = getelementptr %Team, ptr %team, i64 0, i32 7
  store atomic i64 %seats, ptr %open_at seq_cst, align 8
  call void @ring_next(ptr %team, i64 0, i64 %seats)
  ret void
}

; Hands out no more tasks, and returns once no helper is in the kernel.
define void @team_close(ptr %team) nounwind {
  %open_at = getelementptr %Team, ptr %team, i64 0, i32 7
  %busy_at = getelementptr %Team, ptr %team, i64 0, i32 8
  %open = atomicrmw xchg ptr %open_at, i64 0 seq_cst
  %was_open = icmp ne i64 %open, 0
  br i1 %was_open, label %stop, label %look
stop:
  %counter_at = getelementptr %Team, ptr %team, i64 0, i32 4
  %counter = load ptr, ptr %counter_at
  store atomic i64 4611686018427387904, ptr %counter seq_cst, align 8
  br label %look
look:
  %busy = load atomic i64, ptr %busy_at seq_cst, align 8
  %quiet = icmp eq i64 %busy, 0
  br i1 %quiet, label %done, label %wait
wait:
  call void @listen(ptr %team, i64 0)
  br label %look
done:
  ret void
}

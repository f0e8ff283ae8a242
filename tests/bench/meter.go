package main

import (
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A usage is one reading of a process.
type usage struct {
	// cpu is user and system time since the process started, in seconds.
	cpu float64
	// rss includes mapped files, and anon does not. highWater is the kernel's
	// record of the highest rss. All are in bytes.
	rss, anon, highWater float64
}

// A meter reads one process.
type meter struct {
	name    string
	process *rig.Process

	mu   sync.Mutex
	last usage
}

// read returns the last good reading if the process has gone, so that a server
// killed at the memory cap still has figures.
func (m *meter) read() usage {
	m.mu.Lock()
	defer m.mu.Unlock()
	if u, err := readUsage(m.process.PID()); err == nil && u.rss > 0 {
		m.last = u
	}
	return m.last
}

func readUsage(pid int) (usage, error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return usage{}, err
	}
	status, err := proc.NewStatus()
	if err != nil {
		return usage{}, err
	}
	var cpu unix.Timespec
	if err := unix.ClockGettime(cpuClock(pid), &cpu); err != nil {
		return usage{}, err
	}
	return usage{
		cpu:       time.Duration(cpu.Nano()).Seconds(),
		rss:       float64(status.VmRSS),
		anon:      float64(status.RssAnon),
		highWater: float64(status.VmHWM),
	}, nil
}

// cpuClock is Linux's clock_getcpuclockid(3). It counts nanoseconds, where
// /proc/<pid>/stat counts hundredths of a second.
func cpuClock(pid int) int32 {
	const schedulerClock = 2
	return int32(^pid<<3 | schedulerClock)
}

func describeMachine() string {
	text := fmt.Sprintf("%s %s/%s, %d cores", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU())
	fs, err := procfs.NewDefaultFS()
	if err != nil {
		return text
	}
	if cpus, err := fs.CPUInfo(); err == nil && len(cpus) > 0 && cpus[0].ModelName != "" {
		text += " of " + cpus[0].ModelName
	}
	if memory, err := fs.Meminfo(); err == nil && memory.MemTotalBytes != nil {
		text += ", " + inBytes.format(float64(*memory.MemTotalBytes))
	}
	return text
}

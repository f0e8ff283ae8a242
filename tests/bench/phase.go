package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
)

const (
	sampleInterval   = 50 * time.Millisecond
	progressInterval = 3 * time.Second
	pollInterval     = 2 * time.Millisecond
)

// A cost is what one phase took. CPU and memory are the peer's own: for a
// proxy they leave out the etcd behind it.
type cost struct {
	// wall, cpu and etcdCPU are in seconds.
	wall, cpu, etcdCPU float64
	// end is the reading at the end of the phase.
	end usage
	// peakRSS and peakAnon are the highest samples within the phase.
	peakRSS, peakAnon float64
}

// phase runs work under the time and memory caps, and measures it. The work
// must return soon after ctx ends.
//
// If the trial is stopped meanwhile, phase still returns, so that the scenario
// can record how far the peer came. The next phase then ends the scenario.
func (t *trial) phase(name string, work func(ctx context.Context) error) cost {
	return t.longPhase(name, 1, work)
}

// longPhase is phase for work that is due several time caps.
func (t *trial) longPhase(name string, caps int, work func(ctx context.Context) error) cost {
	t.exitIfStopped()
	t.progress.Store(0)
	limit := time.Duration(caps) * t.TimeCap
	timer := time.AfterFunc(limit, func() {
		t.stop(capError(fmt.Sprintf("%q passed the time cap of %v, %s", name, limit, t.done())))
	})
	server := t.server
	if server == nil {
		server = t.etcdMeter
	}

	var c cost
	var observers sync.WaitGroup
	during, finish := context.WithCancel(t.ctx)
	observers.Go(func() { c.peakRSS, c.peakAnon = t.observe(during, name, server) })
	observers.Go(func() { t.profileDuring(during, "profile", name+"-cpu") })
	observers.Go(func() { t.profileDuring(during, "mutex", name+"-mutex") })

	start, before, etcdBefore := time.Now(), server.read(), t.etcdMeter.read()
	if err := work(t.ctx); err != nil {
		t.stop(fmt.Errorf("%q, %s: %w", name, t.done(), err))
	}
	timer.Stop()
	c.wall, c.end = time.Since(start).Seconds(), server.read()
	c.cpu, c.etcdCPU = c.end.cpu-before.cpu, t.etcdMeter.read().cpu-etcdBefore.cpu

	finish()
	observers.Wait()
	c.peakRSS, c.peakAnon = max(c.peakRSS, c.end.rss), max(c.peakAnon, c.end.anon)
	t.Logf("%s: took %s and %s of CPU, RSS %s", name, inSeconds.format(c.wall), inSeconds.format(c.cpu), inBytes.format(c.end.rss))
	t.profileHeap(name)
	return c
}

// observe enforces the memory cap and shows progress until ctx ends.
func (t *trial) observe(ctx context.Context, name string, server *meter) (peakRSS, peakAnon float64) {
	samples, reports := time.NewTicker(sampleInterval), time.NewTicker(progressInterval)
	defer samples.Stop()
	defer reports.Stop()
	for {
		select {
		case <-ctx.Done():
			return peakRSS, peakAnon
		case <-reports.C:
			t.Logf("%s: %s, RSS %s", name, t.done(), inBytes.format(server.read().rss))
		case <-samples.C:
			u := t.readCapped(name, server)
			peakRSS, peakAnon = max(peakRSS, u.rss), max(peakAnon, u.anon)
			if server != t.etcdMeter {
				t.readCapped(name, t.etcdMeter)
			}
		}
	}
}

func (t *trial) readCapped(phase string, m *meter) usage {
	u := m.read()
	if u.rss > float64(t.MemoryCap) {
		// The cause must be set before the kill breaks any stream.
		t.stop(capError(fmt.Sprintf("%s passed the memory cap of %v in %q, %s", m.name, &t.MemoryCap, phase, t.done())))
		m.process.Kill()
	}
	return u
}

func (t *trial) done() string { return humanize.Comma(t.progress.Load()) + " operations done" }

// capIfOverloaded makes a cap of an error which says that etcd, as the peer, gave
// way under the load. What it had spent by then is still a lower bound.
func (t *trial) capIfOverloaded(err error) error {
	if t.peer == etcd && (errors.Is(err, rpctypes.ErrGRPCTimeout) || errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests)) {
		return capError(err.Error())
	}
	return err
}

// quiesce waits until the peer uses under a tenth of a core, so that what one
// phase left for it to do is not charged to the next. Some loads never let it,
// so it waits three seconds at most.
func (t *trial) quiesce(ctx context.Context) error {
	const window, windows = 200 * time.Millisecond, 15
	for range windows {
		before := t.server.read().cpu
		if err := sleep(ctx, window); err != nil {
			return err
		}
		if t.server.read().cpu-before < window.Seconds()/10 {
			break
		}
	}
	return nil
}

// A background is a load that goes on while it is wanted. It then finishes the
// calls that it has begun, so that no put is left in doubt.
type background func(ctx context.Context, wanted func() bool) error

// alongside runs work, on the calling goroutine, with loads in the background.
func alongside(ctx context.Context, work func(context.Context) error, loads ...background) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	var done atomic.Bool
	for _, load := range loads {
		group.Go(func() error { return load(ctx, func() bool { return !done.Load() }) })
	}
	err := work(ctx)
	done.Store(true)
	// The group keeps the first error, which is the cause of any others.
	group.Go(func() error { return err })
	return group.Wait()
}

// until polls cond.
func until(ctx context.Context, interval time.Duration, cond func() bool) error {
	for !cond() {
		if err := sleep(ctx, interval); err != nil {
			return err
		}
	}
	return nil
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}

// inOrder runs steps one after another, and stops at the first error.
func inOrder(ctx context.Context, steps ...func(context.Context) error) error {
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

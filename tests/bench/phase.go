package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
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
	observers.Go(func() { t.profileCPU(during, name) })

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

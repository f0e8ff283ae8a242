package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	behindRate = 3000
	// defaultMaxLag is the proxy's default for max_lag.
	defaultMaxLag = 5 * time.Second
	// currentLag is the most that a mirror may lag and be called current.
	currentLag    = 500 * time.Millisecond
	probeInterval = 25 * time.Millisecond
)

var (
	behindMisled  = measure{Name: "ready while over 5 s behind", Unit: inSeconds, Grows: true, Target: upTo(0)}
	behindTime    = measure{Name: "time to be ready and current", Unit: inSeconds, Grows: true}
	behindRestart = measure{Name: "a restart's time to be ready", Unit: inSeconds, Grows: true}
	behindRatio   = measure{Name: "coming back, over a restart", Unit: inTimes, Grows: true, Target: upTo(3)}
	behindPuts    = measure{Name: "puts meanwhile", Unit: perSecond}
)

// etcd is no peer here: while it is stopped, nothing is written for it to miss.
var behindScenario = scenario{
	name:     "behind",
	about:    "the proxy is stopped for 100,000 revisions and goes on under 3,000 puts a second; then it is restarted under the same",
	peers:    []peer{proxy},
	measures: []measure{behindMisled, behindTime, behindRestart, behindRatio, behindPuts},
	run:      runBehind,
}

func runBehind(t *trial) {
	const topics, watches = 10_000, 100
	t.serve(rig.ProxyOptions{})
	revisions := t.size(100_000)
	l := newLedger(workload{}, revisions+t.putsWithin(2, behindRate))
	w, f := t.newWriter(l), t.newFleet(l, shape{watches: watches, streams: 1, connections: 1})
	load := w.steadily(behindRate, topics)
	t.phase("create", f.create)

	t.proxy.Freeze()
	t.longPhase("write", 3, func(ctx context.Context) error {
		if err := w.flood(ctx, revisions, historyWriters, topics); err != nil {
			return err
		}
		// A small scale must leave the mirror too far behind as well.
		return sleep(ctx, defaultMaxLag+time.Second-l.lag(0, l.now()))
	})

	var back comeback
	c := t.phase("go on", func(ctx context.Context) error {
		t.proxy.Thaw()
		return alongside(ctx, func(ctx context.Context) (err error) {
			back, err = awaitComeback(ctx, t, l)
			return err
		}, load)
	})
	t.record(behindPuts, float64(l.len()-revisions)/c.wall)
	record := t.record
	if !back.complete {
		record = t.recordAtLeast
	}
	record(behindMisled, back.misled.Seconds())
	record(behindTime, back.took.Seconds())
	if back.complete {
		t.phase("check", f.drain)
	}
	f.close()

	var restart time.Duration
	t.proxy.Kill()
	// The next process's CPU time starts at zero.
	t.server = &meter{name: t.server.name, process: t.proxy.Process}
	t.phase("restart", func(ctx context.Context) error {
		return alongside(ctx, func(ctx context.Context) error {
			start := time.Now()
			t.proxy.Restart()
			err := until(ctx, probeInterval, t.proxy.Ready)
			restart = time.Since(start)
			return err
		}, load)
	})
	t.record(behindRestart, restart.Seconds())
	t.exitIfStopped()
	record(behindRatio, back.took.Seconds()/restart.Seconds())
}

// A comeback is how a proxy that was behind became ready and current.
type comeback struct {
	took time.Duration
	// misled is for how long it said that it was ready, and lagged by over defaultMaxLag.
	misled time.Duration
	// complete is false if the wait was given up.
	complete bool
}

// awaitComeback gives up after half a time cap, so that the trial can go on. It
// judges the lag by the ledger, and not by what the proxy believes.
func awaitComeback(ctx context.Context, t *trial, l *ledger) (comeback, error) {
	var back comeback
	var rev int64
	for start := time.Now(); back.took < t.TimeCap/2; {
		// The revision is read last, so the lag at the answer was at least this.
		asked := l.now()
		ready := t.proxy.Ready()
		reported, err := mirrorRevision(t.proxy)
		if err != nil {
			return back, err
		}
		// A mirror that is seeding again may report none.
		rev = max(rev, reported)
		lag := l.lag(rev, asked)
		back.took, back.complete = time.Since(start), ready && lag <= currentLag
		if back.complete {
			break
		}
		if err := sleep(ctx, probeInterval); err != nil {
			return back, err
		}
		if ready && lag > defaultMaxLag {
			back.misled += time.Duration(l.now() - asked)
		}
	}
	return back, nil
}

func mirrorRevision(p *rig.Proxy) (int64, error) {
	var status struct {
		Clusters map[string]struct {
			Revision int64 `json:"revision"`
		} `json:"clusters"`
	}
	code, body := p.Get("/etcd/status")
	if code != http.StatusOK {
		return 0, fmt.Errorf("the proxy's status: %d: %s", code, body)
	}
	if err := json.Unmarshal([]byte(body), &status); err != nil {
		return 0, fmt.Errorf("the proxy's status: %w", err)
	}
	return status.Clusters["default"].Revision, nil
}

package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	prefixCPU  = measure{Name: "CPU, over a full mirror's", Unit: inTimes, Target: upTo(0.1)}
	prefixDisk = measure{Name: "disk, over a full mirror's", Unit: inTimes, Target: upTo(0.1)}
)

func mirrorOf(w workload) string {
	prefix, _ := w.everything()
	return fmt.Sprintf("mirror_prefix %s\n", prefix)
}

var onePrefixScenario = scenario{
	name:     "one-prefix",
	about:    "2,000 puts a second, of which 1% are under mirror_prefix, beside a mirror of all keys",
	peers:    []peer{proxy},
	measures: []measure{prefixCPU, prefixDisk},
	run: func(t *trial) {
		const rate, topics = 2000, 100_000
		fullDir, prefixDir := t.TempDir(), t.TempDir()
		t.serve(rig.ProxyOptions{Cluster: "mirror_dir " + fullDir})
		full, fullProcess := t.server, t.proxy.Process
		t.serve(rig.ProxyOptions{Cluster: mirrorOf(workload{}) + "mirror_dir " + prefixDir})

		puts := int(t.span(30*time.Second).Seconds() * rate)
		inside, outside := newLedger(workload{}, puts), newLedger(workload{space: 1}, t.putsWithin(1, rate))
		f := t.newFleet(inside, shape{watches: t.size(1000), streams: 1, connections: 1})
		t.phase("create", f.create)
		w, before := t.newWriter(inside), full.read().cpu
		c := t.phase("write", func(ctx context.Context) error {
			return alongside(ctx, func(ctx context.Context) error {
				return inOrder(ctx, func(ctx context.Context) error { return w.pace(ctx, puts/100, rate/100, t.size(1000)) }, f.drain)
			}, t.newWriter(outside).steadily(rate-rate/100, topics))
		})
		t.record(prefixCPU, c.cpu/(full.read().cpu-before))
		t.record(prefixDisk, t.allocated(prefixDir, t.proxy.Process)/t.allocated(fullDir, fullProcess))
	},
}

var (
	gapFollowing = measure{Name: "CPU to follow, over that with a gap of one", Unit: inTimes, Target: upTo(1.25)}
	gapReplay    = measure{Name: "CPU to seed and replay, over that", Unit: inTimes, Target: upTo(1.25)}
)

var gapScenario = scenario{
	name:     "gap",
	about:    "a mirror of one prefix follows, seeds and replays 20,000 revisions, with a gap of a billion in their middle",
	peers:    []peer{proxy},
	measures: []measure{gapFollowing, gapReplay},
	run: func(t *trial) {
		var one, billion gapCost
		for range turns {
			one.add(t, 1)
			billion.add(t, 1e9)
		}
		t.record(gapFollowing, billion.following/one.following)
		t.record(gapReplay, billion.replay/one.replay)
	},
}

// A gapCost is in seconds of the proxy's CPU.
type gapCost struct{ following, replay float64 }

// add measures one history with a gap. That replaces the store, since etcd reads all of its history for a mirror that seeds.
func (c *gapCost) add(t *trial, gap int) {
	t.etcd.Kill()
	t.startEtcd(rig.EtcdOptions{})
	half := t.size(10_000)
	l := newLedger(workload{}, 2*half)
	write := func(ctx context.Context) error { return t.newWriter(l).flood(ctx, half, historyWriters, half) }
	watch := func(name string, work func(ctx context.Context) error) cost {
		f := t.newFleet(l, shape{watches: half, streams: 1, connections: 1})
		f.startRevision = firstRevision
		spent := t.phase(name, func(ctx context.Context) error { return inOrder(ctx, f.create, work, f.drain) })
		f.close()
		t.proxy.Kill()
		t.server = nil
		return spent
	}

	seedProxy(t, "empty", mirrorOf(workload{}))
	t.phase("write", write)
	t.skipRevisions(gap)
	c.following += watch("follow", write).end.cpu

	seedProxy(t, "history", mirrorOf(workload{}))
	c.replay += watch("replay", func(context.Context) error { return nil }).end.cpu
}

// skipRevisions has etcd make no revision up to one that is so many further, and compact nothing.
// Writing them would take days, so it adds a row to the stopped member's database.
func (t *trial) skipRevisions(n int) {
	rev := int64(t.etcd.Metric("etcd_debugging_mvcc_current_revision")) + int64(n)
	_ = t.etcd.Stop() // It ends itself with the signal, once all is written.
	db := backend.NewDefaultBackend(zap.NewNop(), filepath.Join(t.etcd.DataDir, "member", "snap", "db"))
	row, err := proto.Marshal(&mvccpb.KeyValue{Key: fmt.Append(nil, "outside", rev), CreateRevision: rev, ModRevision: rev, Version: 1})
	tx := db.BatchTx()
	tx.LockOutsideApply()
	tx.UnsafePut(schema.Key, mvcc.RevToBytes(mvcc.Revision{Main: rev}, mvcc.NewRevBytes()), row)
	tx.Unlock()
	if err := errors.Join(err, db.Close()); err != nil {
		t.Fatalf("adding a row: %v", err)
	}
	t.etcd.Start()
	t.etcd.WaitReady()
}

var (
	warmBytes = measure{Name: "sent by etcd, over its database", Unit: inTimes, Target: upTo(0.01)}
	warmTime  = measure{Name: "start to ready, over a cold start's", Unit: inTimes, Target: upTo(1)}
	warmExit  = measure{Name: "time to exit", Unit: inSeconds}
)

var warmScenario = scenario{
	name:     "warm",
	about:    "a proxy with mirror_keep restarts on 1,000,000 keys, of which 1,000 have changed meanwhile",
	peers:    []peer{proxy},
	measures: []measure{warmBytes, warmTime, warmExit},
	run: func(t *trial) {
		const sentBytes = "etcd_network_client_grpc_sent_bytes_total"
		keys, missed := t.size(1_000_000), t.size(1000)
		l := newLedger(workload{}, keys+turns*missed)
		w := t.newWriter(l)
		t.longPhase("write", 2, func(ctx context.Context) error { return w.fill(ctx, 0, keys) })
		var cold, warm, sent, exit float64
		for turn := range turns {
			options := "mirror_keep\nmirror_dir " + t.TempDir()
			cold += seedProxy(t, "cold", options).wall
			stopping := time.Now()
			if err := t.proxy.Stop(); err != nil {
				t.Fatalf("stopping the proxy: %v", err)
			}
			exit, t.server = max(exit, time.Since(stopping).Seconds()), nil
			t.phase("miss", func(ctx context.Context) error { return w.flood(ctx, missed, historyWriters, keys) })
			before := t.etcd.Metric(sentBytes)
			warm += seedProxy(t, "warm", options).wall
			sent = max(sent, t.etcd.Metric(sentBytes)-before)
			checkSeeded(t, l, fmt.Sprint("check ", turn))
		}
		t.record(warmBytes, sent/t.etcd.Metric("etcd_mvcc_db_total_size_in_bytes"))
		t.record(warmTime, warm/cold)
		t.record(warmExit, exit)
	},
}

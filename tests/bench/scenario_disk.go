package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sys/unix"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	diskMargin   = 64 << 20
	diskPatience = 30 * time.Second
)

var (
	diskBurst  = measure{Name: "on disk after the burst", Unit: inBytes}
	diskAfter  = measure{Name: "on disk at the end", Unit: inBytes}
	diskExcess = measure{Name: "over etcd's database, within 30 s", Unit: inBytes, Target: upTo(diskMargin)}
	diskTime   = measure{Name: "time to come within 64 MiB", Unit: inSeconds, Grows: true}
)

var diskScenario = scenario{
	name:     "disk",
	about:    "500 MB are put and deleted, and etcd is compacted and defragmented",
	peers:    []peer{proxy, etcd},
	measures: []measure{diskBurst, diskAfter, diskExcess, diskTime},
	run:      runDisk,
}

func runDisk(t *trial) {
	const writers, valueSize = 4, 100_000
	mirrorDir := t.TempDir()
	t.serve(rig.ProxyOptions{Cluster: fmt.Sprintf("mirror_dir %q", mirrorDir)})
	// The directory of etcd's database does not hold its log.
	etcdSize := func() float64 { return t.allocated(filepath.Join(t.etcd.DataDir, "member", "snap"), t.etcd.Process) }
	peerSize := etcdSize
	if t.peer == proxy {
		peerSize = func() float64 { return t.allocated(mirrorDir, t.proxy.Process) }
	}

	puts := t.size(5000)
	l := newLedger(workload{prefixes: true, shared: true, valueSize: valueSize}, puts)
	w, f, live := t.newWriter(l), t.newFleet(l, shape{watches: 1, streams: 1, connections: 1}), t.newBystander(0)
	burst := func(ctx context.Context) error { return w.flood(ctx, puts, writers, 1) }
	t.longPhase("burst", 2, func(ctx context.Context) error { return inOrder(ctx, live.create, f.create, burst, f.drain, t.quiesce) })
	f.close()
	t.record(diskBurst, peerSize())

	maintenance := pb.NewMaintenanceClient(t.dial(t.etcd.Addr))
	t.phase("clear", func(ctx context.Context) error {
		if _, err := w.deleteAll(ctx); err != nil {
			return err
		}
		if err := live.ping(ctx); err != nil {
			return err
		}
		rev, err := w.head(ctx)
		if err != nil {
			return err
		}
		if _, err := w.kv.Compact(ctx, &pb.CompactionRequest{Revision: rev, Physical: true}); err != nil {
			return fmt.Errorf("compaction: %w", err)
		}
		if _, err := maintenance.Defragment(ctx, &pb.DefragmentRequest{}); err != nil {
			return fmt.Errorf("defragmentation: %w", err)
		}
		return nil
	})

	var size, excess float64
	c := t.phase("shrink", func(ctx context.Context) error {
		start := time.Now()
		return until(ctx, sampleInterval, func() bool {
			size = peerSize()
			excess = size - etcdSize()
			return excess <= diskMargin || time.Since(start) >= diskPatience
		})
	})
	t.record(diskAfter, size)
	if t.peer == proxy {
		t.record(diskExcess, excess)
		if excess <= diskMargin {
			t.record(diskTime, c.wall)
		} else {
			t.recordAtLeast(diskTime, c.wall)
		}
	}
	// Giving the disk back must not cost a watch.
	t.phase("check", live.ping)
}

// allocated returns the bytes of disk that the files in dir take, with those that
// have been deleted from it but that p still holds open.
func (t *trial) allocated(dir string, p *rig.Process) float64 {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		t.Fatalf("measuring a directory: %v", err)
	}
	// Files come and go meanwhile, and one that has gone takes no room.
	must := func(err error) bool {
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			t.Fatalf("measuring %s: %v", dir, err)
		}
		return err == nil
	}
	const blockSize = 512
	var total float64
	seen := map[uint64]bool{}
	count := func(path string) {
		var stat unix.Stat_t
		if must(unix.Stat(path, &stat)) && !seen[stat.Ino] {
			seen[stat.Ino] = true
			total += float64(stat.Blocks) * blockSize
		}
	}

	must(filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		if must(err) {
			count(path)
		}
		return nil
	}))
	descriptors := fmt.Sprintf("/proc/%d/fd", p.PID())
	entries, err := os.ReadDir(descriptors)
	must(err)
	for _, entry := range entries {
		link := filepath.Join(descriptors, entry.Name())
		if target, err := os.Readlink(link); must(err) && strings.HasPrefix(target, dir+"/") {
			count(link)
		}
	}
	return total
}

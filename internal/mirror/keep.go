package mirror

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/version"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A store is kept by closing it and then writing a manifest beside its file, with that file's
// checksum. Whoever opens it again removes the manifest first. So a process that is killed, at any
// moment, leaves either a store as it was closed, or one without a manifest, which is deleted. The
// checksum also finds what a loss of power has left unwritten, so nothing is synced.

const (
	manifestName = "kept.json"
	// keptFormat changes whenever the manifest or the file is to be read differently.
	keptFormat = 1
	// awayAfter is how long etcd has to answer at the start, before a kept store is served unchecked.
	awayAfter = 1500 * time.Millisecond
	// neighbourWait is how much older than the newest a kept store may be, and be left for another proxy.
	neighbourWait = time.Hour
)

type manifest struct {
	Format int `json:"format"`
	// MVCC is the release of etcd whose code wrote the file.
	MVCC     string `json:"mvcc"`
	Size     int64  `json:"size"`
	Checksum uint32 `json:"crc32c"`
	// Scrubbed is false if an earlier release kept the file, with password hashes in its free pages.
	Scrubbed bool `json:"scrubbed"`

	Name   string `json:"name"`
	Source string `json:"source"`
	Prefix []byte `json:"prefix"`

	Cluster  uint64   `json:"cluster"`
	Revision int64    `json:"revision"`
	Floor    int64    `json:"floor"`
	Horizon  int64    `json:"etcd_compact_revision"`
	Timeline timeline `json:"timeline"`
	// CurrentAt is when the store was last known to lack nothing, and AuthOffAt when etcd last let
	// anybody read.
	CurrentAt time.Time `json:"current_at"`
	AuthOffAt time.Time `json:"auth_off_at"`
}

// A sealed manifest has a checksum of its own.
type sealed struct {
	Manifest json.RawMessage `json:"manifest"`
	Checksum uint32          `json:"crc32c"`
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (m *manifest) encode() ([]byte, error) {
	text, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	return json.Marshal(sealed{text, crc32.Checksum(text, castagnoli)})
}

func decodeManifest(text []byte) (*manifest, error) {
	var s sealed
	var m manifest
	switch {
	case json.Unmarshal(text, &s) != nil || json.Unmarshal(s.Manifest, &m) != nil:
		return nil, errors.New("its manifest cannot be read")
	case m.Format != keptFormat || m.MVCC != version.Cluster(version.Version):
		return nil, fmt.Errorf("it has format %d of etcd %s, and this build has %d of %s", m.Format, m.MVCC, keptFormat, version.Cluster(version.Version))
	case crc32.Checksum(s.Manifest, castagnoli) != s.Checksum || len(m.Timeline.Points) == 0:
		return nil, errors.New("its manifest is damaged")
	}
	return &m, nil
}

func checksum(path string) (size int64, sum uint32, _ error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, 0, err
	}
	defer file.Close()
	hash := crc32.New(castagnoli)
	size, err = io.Copy(hash, file)
	return size, hash.Sum32(), err
}

// keep closes the store, and leaves it for the next process. If that fails, it removes it.
func (r *replicator) keep() error {
	store, settings := r.store, r.settings.Load()
	r.withhold(nil)
	described := manifest{
		Format: keptFormat, MVCC: version.Cluster(version.Version), Name: settings.Name, Source: r.lastLive.source, Prefix: []byte(store.prefix),
		Cluster: r.cluster(), Revision: store.Rev(), Floor: r.Floor(), Horizon: store.Horizon(), Timeline: r.timeline,
		CurrentAt: r.CurrentAt(), AuthOffAt: r.up.AuthOffAt(), Scrubbed: true,
	}
	r.replica = replica{}
	err := store.closeWithin(closeTimeout)
	if err == nil {
		described.Size, described.Checksum, err = checksum(store.scratch.file())
	}
	var text []byte
	if err == nil {
		text, err = described.encode()
	}
	if err == nil {
		err = os.WriteFile(filepath.Join(store.scratch.dir, manifestName), text, 0o600)
	}
	if err != nil {
		return errors.Join(err, store.scratch.remove())
	}
	return store.scratch.lock.Close()
}

// A candidate is a kept store that is this cluster's, or whose manifest cannot say.
type candidate struct {
	dir string
	// described is empty if err is set.
	described *manifest
	err       error
}

// candidates returns the newest first.
func (r *replicator) candidates() (all []candidate) {
	for _, dir := range scratchesIn(r.settings.Load().Dir) {
		text, err := os.ReadFile(filepath.Join(dir, manifestName))
		if err != nil {
			continue
		}
		if described, err := decodeManifest(text); err != nil {
			all = append(all, candidate{dir, new(manifest), err})
		} else if described.Name == r.settings.Load().Name {
			all = append(all, candidate{dir, described, nil})
		}
	}
	slices.SortFunc(all, func(a, b candidate) int { return b.described.CurrentAt.Compare(a.described.CurrentAt) })
	return all
}

// takeKept goes on from a store that an earlier process has kept, if there is one that is sound.
func (r *replicator) takeKept() {
	for _, c := range r.candidates() {
		if r.state != absent && c.err == nil {
			if r.CurrentAt().Sub(c.described.CurrentAt) < neighbourWait {
				continue
			}
			c.err = errors.New("no proxy has come for it")
		}
		found, err := lockScratch(c.dir)
		if err != nil {
			continue // Another process has taken it.
		}
		began, store := time.Now(), newStore(found, r.settings.Load().Prefix)
		if err = errors.Join(c.err, os.Remove(filepath.Join(c.dir, manifestName))); err == nil {
			err = r.openKept(store, c.described)
		}
		if err == nil {
			r.log.Info("opened the kept mirror", zap.Int64("revision", store.Rev()), zap.Duration("took", time.Since(began)))
		} else {
			r.log.Warn("dropping a kept mirror", zap.String("dir", c.dir), zap.Error(errors.Join(err, store.Close())))
		}
	}
}

func (r *replicator) openKept(store *Store, described *manifest) error {
	switch {
	case !r.settings.Load().Keep:
		return errors.New("mirror_keep is off")
	case string(described.Prefix) != store.prefix:
		return fmt.Errorf("it has the prefix %q", described.Prefix)
	}
	if size, sum, err := checksum(store.scratch.file()); err != nil || size != described.Size || sum != described.Checksum {
		return errors.Join(err, errors.New("its file is not as it was closed"))
	}
	if !described.Scrubbed {
		if err := store.scrubFile(); err != nil {
			return err
		}
	}
	if err := errors.Join(store.openBackend(), store.openKV()); err != nil {
		return err
	}
	if err := store.Advance(described.Revision); err != nil || store.Rev() != described.Revision {
		return errors.Join(err, fmt.Errorf("it is at revision %d, and was closed at %d", store.Rev(), described.Revision))
	}
	store.horizon.Store(max(store.Compacted(), described.Horizon))
	last, err := store.markAt(store.Rev())
	if err != nil {
		return err
	}
	r.replica = replica{state: kept, store: store, last: last, timeline: described.Timeline, checks: checks{lastAt: r.startedAt}, seededAt: time.Now()}
	r.lastLive.source = described.Source
	r.floor.Store(&floor{cluster: described.Cluster})
	r.raiseFloor(described.Cluster, max(described.Floor, store.Rev()))
	r.meter.reached.Store(store.Rev())
	r.meter.note(reading{described.CurrentAt, store.Rev()})
	if described.Source == r.settings.Load().Source {
		r.up.RecallAuthOff(described.AuthOffAt)
	}
	return nil
}

// offerKept gives the sink a kept store that etcd is not there to vouch for, unless there is a sign
// that it is another cluster's.
func (r *replicator) offerKept() {
	answering := r.up.Origin().Cluster
	sameCluster := r.lastLive.source == r.settings.Load().Source && (answering == 0 || answering == r.cluster())
	if r.state == kept && sameCluster {
		r.publish(offered)
		r.log.Warn("etcd is away, so registries and etcd_watch serve the kept mirror", zap.Int64("revision", r.store.Rev()))
	}
}

// awaitLink waits for a member.
func (r *replicator) awaitLink(ctx context.Context) (*upstream.Link, error) {
	if r.state == kept {
		brief, cancel := context.WithDeadline(ctx, r.startedAt.Add(awayAfter))
		defer cancel()
		if link, err := r.up.Link(brief); err == nil {
			return link, nil
		}
		r.offerKept()
	}
	return r.up.Link(ctx)
}

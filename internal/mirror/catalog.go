package mirror

import (
	"context"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/google/btree"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// catalogLife is how long a Catalog is kept at least after its last use.
const catalogLife = 10 * time.Minute

// An Entry is a live key without its value.
type Entry struct {
	Key string
	// Size is that of the key and the value.
	Size           int64
	Lease, Created int64
}

// A Catalog lists the live keys under a prefix, in memory. mvcc knows a key's size and lease only
// by reading its row, which takes seconds for a million keys. A Catalog does that once, when it is
// first asked for, and then follows the store's writes for as long as it is in use.
//
// It is filled page by page while the writes go on. Both say what a key is, rather than how it
// has changed, so their order matters only for a key that both touch, and then the write wins.
type Catalog struct {
	prefix string
	// filled is closed when the pages are done. err is then why they failed, if they did.
	filled chan struct{}
	err    error
	// used is guarded by the lock of the catalogs, so that none is dropped just as it is handed out.
	used bool

	// mu guards the rest.
	mu      sync.Mutex
	entries *btree.BTreeG[Entry]
	bytes   int64
	// written has the keys that writes have touched, and is nil once the pages are done.
	written map[string]struct{}
}

// catalogs are a store's. The zero value is ready.
type catalogs struct {
	mu  sync.Mutex
	all []*Catalog
}

// Catalog returns that of a prefix, which has every revision up to the store's Rev.
func (s *Store) Catalog(ctx context.Context, prefix string) (*Catalog, error) {
	c := s.catalogOf(prefix)
	select {
	case <-c.filled:
		return c, c.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (s *Store) catalogOf(prefix string) *Catalog {
	s.catalogs.mu.Lock()
	defer s.catalogs.mu.Unlock()
	if i := slices.IndexFunc(s.catalogs.all, func(c *Catalog) bool { return c.prefix == prefix }); i >= 0 {
		s.catalogs.all[i].used = true
		return s.catalogs.all[i]
	}
	c := &Catalog{
		prefix: prefix, used: true, filled: make(chan struct{}), written: map[string]struct{}{},
		entries: btree.NewG(32, func(a, b Entry) bool { return a.Key < b.Key }),
	}
	s.catalogs.all = append(s.catalogs.all, c)
	contain.Go(func() { s.keepCatalog(c) })
	return c
}

// keepCatalog ends with the store, if not before.
func (s *Store) keepCatalog(c *Catalog) {
	c.err = contain.Do(func() error { return c.fill(s) })
	close(c.filled)
	for s.catalogs.retain(c) {
		wake.Sleep(s.failed, catalogLife)
	}
}

// retain drops c unless it has been used since the last call, and reports whether it stays.
func (cs *catalogs) retain(c *Catalog) bool {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	stays := c.used && c.err == nil
	c.used = false
	cs.all = slices.DeleteFunc(cs.all, func(other *Catalog) bool { return other == c && !stays })
	return stays
}

func (c *Catalog) fill(s *Store) error {
	err := s.eachKey(c.prefix, 0, c.addRead)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.written = nil
	return err
}

// addRead takes a key from a page, unless a write has touched it.
func (c *Catalog) addRead(kv *mvccpb.KeyValue) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, written := c.written[string(kv.Key)]; !written {
		c.put(kv)
	}
}

// put needs c.mu.
func (c *Catalog) put(kv *mvccpb.KeyValue) {
	e := Entry{string(kv.Key), int64(len(kv.Key) + len(kv.Value)), kv.Lease, kv.CreateRevision}
	old, _ := c.entries.ReplaceOrInsert(e)
	c.bytes += e.Size - old.Size
}

// apply must follow the write to mvcc, so that a catalog which it misses reads those rows.
func (cs *catalogs) apply(events []*mvccpb.Event) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for _, c := range cs.all {
		for _, ev := range events {
			if keyspace.Namespace(c.prefix).Holds(ev.Kv.Key) {
				c.apply(ev)
			}
		}
	}
}

func (c *Catalog) apply(ev *mvccpb.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.written != nil {
		c.written[string(ev.Kv.Key)] = struct{}{}
	}
	if ev.Type == mvccpb.Event_PUT {
		c.put(ev.Kv)
		return
	}
	old, _ := c.entries.Delete(Entry{Key: string(ev.Kv.Key)})
	c.bytes -= old.Size
}

// measure returns the sum of the entries' sizes, and fills in that of each key in sizes.
func (c *Catalog) measure(sizes map[string]int64) (bytes int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range sizes {
		e, _ := c.entries.Get(Entry{Key: key})
		sizes[key] = e.Size
	}
	return c.bytes
}

// A Listing is a Catalog at one moment. Reading it takes no lock.
type Listing struct{ entries *btree.BTreeG[Entry] }

// Listing copies nothing: a write copies the nodes that it changes.
func (c *Catalog) Listing() Listing {
	c.mu.Lock()
	defer c.mu.Unlock()
	return Listing{c.entries.Clone()}
}

// In yields the entries of a range, in order.
func (l Listing) In(r keyspace.Range) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		if r.End == "" {
			l.entries.AscendGreaterOrEqual(Entry{Key: r.Start}, yield)
		} else {
			l.entries.AscendRange(Entry{Key: r.Start}, Entry{Key: r.End}, yield)
		}
	}
}

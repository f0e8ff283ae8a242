package mirror

import "time"

const defaultMaxLag = 5 * time.Second

// Settings are what the config says of the mirror. The zero value mirrors every key, as etcd has it.
type Settings struct {
	// Prefix is that of the only keys to mirror.
	Prefix string

	// Dir is where the next store goes.
	Dir string
	// MaxLag is how far behind etcd the mirror may be without a Fault. Zero is defaultMaxLag.
	MaxLag time.Duration

	// Keep has the store left on disk at the end, and looked for at the start. Name tells it from
	// those of other clusters in the directory, and Source says how the cluster is found.
	Keep         bool
	Name, Source string

	// History is how long to keep what etcd has compacted, within HistorySize bytes.
	History     time.Duration
	HistorySize int64

	// Check is between comparisons with etcd. Zero is none.
	Check time.Duration
}

// Configure must come before Run, and may be called again at any time. A new Prefix means a new seeding.
func (m *Mirror) Configure(s Settings) {
	m.up.Confine(s.Prefix)
	m.settings.Store(&s)
	m.reconfigured.Broadcast()
	m.changed.Broadcast()
}

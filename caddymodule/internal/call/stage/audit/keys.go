package audit

import (
	"go.uber.org/zap/zapcore"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// An entry lists at most entryKeys keys, of up to keySize bytes each.
const (
	entryKeys = 1000
	keySize   = 512
)

func cutKey(key []byte) string {
	if len(key) > keySize {
		return keyspace.Text(key[:keySize]).String() + "…"
	}
	return keyspace.Text(key).String()
}

// A keyList has each key once, in order of arrival.
type keyList struct {
	list []string
	set  map[string]bool
}

func (l *keyList) has(key []byte) bool { return l.set[cutKey(key)] }

func (l *keyList) add(key []byte) {
	if l.set == nil {
		l.set = map[string]bool{}
	}
	if text := cutKey(key); !l.set[text] {
		l.list, l.set[text] = append(l.list, text), true
	}
}

// addDistinct is add for keys that differ from each other, of which there may be millions.
func (l *keyList) addDistinct(text string) {
	if !l.set[text] {
		l.list = append(l.list, text)
	}
}

// parts is how many entries the list takes.
func (l *keyList) parts() int { return (len(l.list) + entryKeys - 1) / entryKeys }

func (l *keyList) part(i int) []string {
	return l.list[min(i*entryKeys, len(l.list)):min((i+1)*entryKeys, len(l.list))]
}

type keyRange struct{ key, end string }

func (r keyRange) MarshalLogObject(out zapcore.ObjectEncoder) error {
	out.AddString("key", r.key)
	out.AddString("range_end", r.end)
	return nil
}

package rig

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// An AuditLog is a file that takes a Caddy's audit entries.
type AuditLog struct {
	tb   TB
	file string
}

// An AuditEntry has the fields of an entry, by the names that the manual gives them.
type AuditEntry struct {
	Logger, Client, Method, Code, Lease, User, Role string
	RemoteIP                                        string `json:"remote_ip"`
	Keys, Deleted                                   []string
	Ranges                                          []map[string]string
	Revision                                        int64
	Duration                                        float64
	Truncated, Unsure                               bool
}

// NewAuditLog returns the log, and the global option that makes Caddy write it.
func NewAuditLog(tb TB) (_ AuditLog, option string) {
	file := filepath.Join(tb.TempDir(), "audit.log")
	return AuditLog{tb, file}, fmt.Sprintf("log audit {\ninclude etcd.audit\noutput file %s\n}\n", file)
}

// Text returns the whole lines that have been written.
func (a AuditLog) Text() string {
	a.tb.Helper()
	data, err := os.ReadFile(a.file)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		a.tb.Fatalf("reading the audit log: %v", err)
	}
	text := string(data)
	return text[:strings.LastIndexByte(text, '\n')+1]
}

// Entries returns all entries, oldest first.
func (a AuditLog) Entries() (all []AuditEntry) {
	a.tb.Helper()
	for line := range strings.Lines(a.Text()) {
		var entry AuditEntry
		if err := json.Unmarshal([]byte(line), &entry); err != nil {
			a.tb.Fatalf("the audit entry %s: %v", line, err)
		}
		all = append(all, entry)
	}
	return all
}
